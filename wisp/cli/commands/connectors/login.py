"""`wisp connectors login` and `wisp connectors logout`."""

from argparse import Namespace

from wisp.cli.connection import connect
from wisp.cli.exits import FAILED, USAGE, Exit
from wisp.cli.options import Actions, add_operand, nonempty
from wisp.cli.terminal.login import follow_link, prompt
from wisp.cli.terminal.output import note, print_result
from wisp.client.api import quote_segment
from wisp.client.errors import ApiError
from wisp.text.jsontext import Json


def define_login_actions(actions: Actions) -> None:
    login = actions.add("login", _login, "log in to an HTTP server that asks for OAuth")
    logout = actions.add("logout", _logout, "erase its login, and ask the issuer to revoke it")
    for action in (login, logout):
        add_operand(action, "name", "the Connector")
    method = login.add_mutually_exclusive_group()
    method.add_argument(
        "--manual", action="store_true", help="use a browser elsewhere, and paste its address"
    )
    method.add_argument(
        "--client-credentials", action="store_true", help="use no browser; reads the secret from stdin"
    )
    login.add_argument(
        "--client-id", type=nonempty, metavar="ID", help="a registered id, or a metadata document's URL"
    )
    login.add_argument("--client-secret-stdin", action="store_true", help="read its secret from stdin")
    login.add_argument("--redirect-uri", metavar="URL", help="the client's redirect, on loopback")
    login.add_argument("--scope", action="append", help="ask for this, not the server's choice; repeatable")
    login.add_argument("--allow-private", action="store_true", help="its issuer is on a private network")


def _login(args: Namespace) -> None:
    has_secret = args.client_secret_stdin or args.client_credentials
    if has_secret and not args.client_id:
        raise Exit(USAGE, "--client-secret-stdin and --client-credentials go with --client-id")
    client, path = connect(args), _path(args)
    client.call("GET", f"{path}/login")  # so that nobody types a secret for a Connector that cannot use it
    body: Json = {
        "manual": args.manual,
        "clientId": args.client_id,
        "clientSecret": has_secret and prompt("client secret", secret=True),
        "clientCredentials": args.client_credentials,
        "redirectUri": args.redirect_uri,
        "scopes": " ".join(args.scope or []).split(),
        "allowPrivate": args.allow_private,
    }
    try:
        status = client.call("POST", f"{path}/login", {name: value for name, value in body.items() if value})
        if "url" in status:
            command = f"wisp connectors login {args.name}"
            follow_link(
                client, status["url"], args.manual, command, f"{path}/login", f"{path}/login/complete"
            )
            status = client.call("GET", f"{path}/login")
    except (Exit, ApiError) as error:
        if "invalid_scope" in str(error):
            raise Exit(FAILED, f"{error} Name the scopes that it grants with --scope.") from None
        raise
    client.call("GET", f"{path}/tools", limit=1)  # fails if the server does not take the new token
    print_result(args, status, f"logged in at {status['issuer']}")
    if status["scopes"]:
        note(f"Scopes asked for: {' '.join(status['scopes'])}")


def _logout(args: Namespace) -> None:
    print_result(args, connect(args).call("DELETE", f"{_path(args)}/login"), "logged out")


def _path(args: Namespace) -> str:
    return f"/v1/connectors/{quote_segment(args.name)}"
