"""The Win32 functions that Wisp calls, under Microsoft's names. Each raises OSError when it fails."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_void_p as POINTER
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPWSTR
from typing import Any

assert sys.platform == "win32"

CURRENT_PROCESS = HANDLE(-1)
MAX_PATH_CHARS = 32768

_kernel, _security = (ctypes.WinDLL(name, use_last_error=True) for name in ("kernel32", "advapi32"))


def error(code: int) -> OSError:
    """The subclass and the errno follow from `code`."""
    return OSError(None, ctypes.FormatError(code).rstrip(". \r\n"), None, code)


def _bind(function: Any, returns: Any, *takes: Any, failure: int | None = 0) -> Callable[..., Any]:
    """`failure` is what the function returns when it fails, or None if it returns an error code itself."""

    def check(result: int | None, *_: object) -> int | None:
        if failure is None and result:
            raise error(result)
        if (result or 0) == failure:
            raise error(ctypes.get_last_error())
        return result

    function.restype, function.argtypes, function.errcheck = returns, takes, check
    bound: Callable[..., Any] = function
    return bound


CloseHandle = _bind(_kernel.CloseHandle, BOOL, HANDLE)
LocalFree = _bind(_kernel.LocalFree, POINTER, POINTER, failure=None)
GetConsoleMode = _bind(_kernel.GetConsoleMode, BOOL, HANDLE, POINTER)
GetSystemDirectory = _bind(_kernel.GetSystemDirectoryW, DWORD, LPWSTR, DWORD)

CreateFile = _bind(
    _kernel.CreateFileW,
    HANDLE,
    LPCWSTR,
    DWORD,
    DWORD,
    POINTER,
    DWORD,
    DWORD,
    HANDLE,
    failure=HANDLE(-1).value,
)
GetFinalPathNameByHandle = _bind(_kernel.GetFinalPathNameByHandleW, DWORD, HANDLE, LPWSTR, DWORD, DWORD)
MoveFileEx = _bind(_kernel.MoveFileExW, BOOL, LPCWSTR, LPCWSTR, DWORD)
LockFileEx = _bind(_kernel.LockFileEx, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD, POINTER)
UnlockFile = _bind(_kernel.UnlockFile, BOOL, HANDLE, DWORD, DWORD, DWORD, DWORD)

CreateEvent = _bind(_kernel.CreateEventW, HANDLE, POINTER, BOOL, BOOL, LPCWSTR)
OpenEvent = _bind(_kernel.OpenEventW, HANDLE, DWORD, BOOL, LPCWSTR)
SetEvent = _bind(_kernel.SetEvent, BOOL, HANDLE)

CreateJobObject = _bind(_kernel.CreateJobObjectW, HANDLE, POINTER, LPCWSTR)
SetInformationJobObject = _bind(_kernel.SetInformationJobObject, BOOL, HANDLE, DWORD, POINTER, DWORD)
AssignProcessToJobObject = _bind(_kernel.AssignProcessToJobObject, BOOL, HANDLE, HANDLE)
TerminateJobObject = _bind(_kernel.TerminateJobObject, BOOL, HANDLE, DWORD)
OpenProcess = _bind(_kernel.OpenProcess, HANDLE, DWORD, BOOL, DWORD)
SetPriorityClass = _bind(_kernel.SetPriorityClass, BOOL, HANDLE, DWORD)
# ResumeThread needs the thread's handle, which `subprocess` closes.
NtResumeProcess = _bind(ctypes.WinDLL("ntdll").NtResumeProcess, BOOL, HANDLE, failure=None)

OpenProcessToken = _bind(_security.OpenProcessToken, BOOL, HANDLE, DWORD, POINTER)
GetTokenInformation = _bind(_security.GetTokenInformation, BOOL, HANDLE, DWORD, POINTER, DWORD, POINTER)
GetUserProfileDirectory = _bind(
    ctypes.WinDLL("userenv", use_last_error=True).GetUserProfileDirectoryW, BOOL, HANDLE, LPWSTR, POINTER
)
ConvertSidToStringSid = _bind(_security.ConvertSidToStringSidW, BOOL, POINTER, POINTER)
ConvertStringSecurityDescriptorToSecurityDescriptor = _bind(
    _security.ConvertStringSecurityDescriptorToSecurityDescriptorW, BOOL, LPCWSTR, DWORD, POINTER, POINTER
)
ConvertSecurityDescriptorToStringSecurityDescriptor = _bind(
    _security.ConvertSecurityDescriptorToStringSecurityDescriptorW,
    BOOL,
    POINTER,
    DWORD,
    DWORD,
    POINTER,
    POINTER,
)
GetSecurityDescriptorOwner = _bind(_security.GetSecurityDescriptorOwner, BOOL, POINTER, POINTER, POINTER)
GetSecurityDescriptorDacl = _bind(_security.GetSecurityDescriptorDacl, BOOL, *[POINTER] * 4)
GetFileSecurity = _bind(_security.GetFileSecurityW, BOOL, LPCWSTR, DWORD, POINTER, DWORD, POINTER)
SetFileSecurity = _bind(_security.SetFileSecurityW, BOOL, LPCWSTR, DWORD, POINTER)
SetNamedSecurityInfo = _bind(
    _security.SetNamedSecurityInfoW, DWORD, LPCWSTR, DWORD, DWORD, *[POINTER] * 4, failure=None
)
