"""Giving a new file the extended attributes, and so the ACL, of the one that it will replace. It blocks."""

import errno
import os
import sys

_ACL = "system.posix_acl_access"
_OF_THE_CONTENT = ("security.capability", "security.evm", "security.ima")  # any write makes these void
_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4


def copy(old: int, new: int) -> None:
    """Between two open files. Raises OSError if any would be lost."""
    try:
        _copy(old, new)
    except OSError as error:
        reason = f"Its extended attributes or its ACL could not be kept ({error.strerror})"
        raise OSError(error.errno, reason) from None


if sys.platform == "linux":

    def _copy(old: int, new: int) -> None:
        wanted, present = _read(old), _read(new)
        if _ACL in present and _ACL not in wanted:  # the folder gives it to each new file
            os.removexattr(new, _ACL)
        for name in sorted(wanted, key=lambda name: name == _ACL):  # the ACL may forbid setting the rest
            if present.get(name) != wanted[name]:
                os.setxattr(new, name, wanted[name])

    def _read(file: int) -> dict[str, bytes]:
        try:
            names = os.listxattr(file)
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return {}
        return {name: os.getxattr(file, name) for name in names if name not in _OF_THE_CONTENT}

elif sys.platform == "darwin":
    import ctypes

    def _copy(old: int, new: int) -> None:
        libc = ctypes.CDLL(None, use_errno=True)
        failed = libc.fcopyfile(old, new, None, _COPYFILE_ACL | _COPYFILE_XATTR)
        if failed and (code := ctypes.get_errno()) != errno.ENOTSUP:
            raise OSError(code, os.strerror(code))

else:

    def _copy(old: int, new: int) -> None:
        """Python has no call for them here."""
