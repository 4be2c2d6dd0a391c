"""Signing in to Telegram on the terminal, for `wisp connectors add telegram`."""

import asyncio
import getpass
import re
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from wisp.cli.terminal.output import note
from wisp.connectors.telegram.server import NO_EXTRA
from wisp.failures import WispError
from wisp.text.jsontext import Json

MAX_ATTEMPTS = 3

# By the name of Telethon's exception.
_ERROR_MESSAGES = {
    "ApiIdInvalidError": "Telegram does not know that API id and hash: check them at https://my.telegram.org.",
    "PhoneNumberInvalidError": "Telegram does not accept that phone number: give it with its country code.",
    "PhoneNumberUnoccupiedError": "That phone number has no account: sign up in a Telegram app first.",
    "PhoneNumberBannedError": "Telegram has banned that phone number.",
    "PhoneCodeExpiredError": "The code has expired: run the command again for a new one.",
    "PhoneCodeInvalidError": "That is not the code.",
    "PasswordHashInvalidError": "That is not the password.",
}


def sign_in() -> Json:
    """Ask for the account, sign in, and return the Connector's `command`, `args` and `env`."""
    try:
        from wisp.connectors.telegram import account
    except ImportError:
        raise WispError(NO_EXTRA) from None

    note("An API id and hash come from https://my.telegram.org, under API development tools.")
    api_id = _prompt("API id", r"[1-9]\d{0,8}", "a number")
    api_hash = _prompt("API hash", "[0-9a-fA-F]{32}", "32 hexadecimal digits", secret=True)
    phone = _prompt("Phone number", r"\+?\d{5,15}", "digits, beginning with the country code")

    # The loop runs only for each request, so that Ctrl-C works at a prompt.
    with asyncio.Runner() as runner:
        client = account.new_client("", int(api_id), api_hash)

        def run(step: Coroutine[Any, Any, Any]) -> None:
            runner.run(asyncio.wait_for(step, account.TIMEOUT_SECONDS))

        async def disconnect() -> None:  # Telethon's is a coroutine only while the loop is running
            await client.disconnect()

        try:
            run(client.connect())
            run(client.send_code_request(phone))
            _submit_credentials(lambda **credentials: run(client.sign_in(phone, **credentials)))
            session = client.session.save()
        except WispError:
            raise
        except (Exception, asyncio.CancelledError) as error:
            raise WispError(_ERROR_MESSAGES.get(type(error).__name__) or account.explain(error)) from None
        finally:
            run(disconnect())
    env = {account.API_ID: api_id, account.API_HASH: api_hash, account.SESSION: session}
    return {"command": "wisp", "args": ["connectors", "serve", "telegram"], "env": env}


def _submit_credentials(submit: Callable[..., None]) -> None:
    """Ask for the code, and the password if the account has one. A wrong one is asked for again."""
    needs_password, attempts_left = False, MAX_ATTEMPTS
    while True:
        try:
            if needs_password:
                return submit(password=_prompt("Two-step verification password", secret=True))
            return submit(code=_prompt("The code that Telegram sent", r"\S+", "the code alone", secret=True))
        except Exception as error:
            name, attempts_left = type(error).__name__, attempts_left - 1
            if name == "SessionPasswordNeededError" and not needs_password:
                needs_password, attempts_left = True, MAX_ATTEMPTS
            elif name in ("PhoneCodeInvalidError", "PasswordHashInvalidError") and attempts_left:
                note(_ERROR_MESSAGES[name])
            else:
                raise


def _prompt(
    label: str, pattern: str = "", expected: str = "at least one character", *, secret: bool = False
) -> str:
    """With a `pattern`, separators such as spaces and dashes are removed. Without, input is kept as typed."""
    for _ in range(MAX_ATTEMPTS):
        try:
            answer = _read(f"{label}: ", secret)
        except EOFError:
            raise WispError(f"The input ended at the question: {label}.") from None
        except UnicodeError:
            raise WispError("The input is not text in this terminal's encoding.") from None
        if pattern:
            answer = re.sub(r"[\s().\-\u202a-\u202e\ufeff]", "", answer)
        if re.fullmatch(pattern or ".+", answer, re.ASCII):
            return answer
        note(f"That must be {expected}.")
    raise WispError(f"No usable answer was given to the question: {label}.")


def _read(prompt: str, secret: bool) -> str:
    if secret and sys.stdin.isatty():
        return getpass.getpass(prompt, sys.stderr)
    print(prompt, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.rstrip("\r\n")
