"""The core knows no provider's format."""

import re

from tests.support.runtime import CHECKOUT

PROVIDER_FIELDS = re.compile(
    r"""["'](tool_calls|tool_call_id|tool_choice|tool_use|function|image_url|file_data|reasoning(_\w+)?|choices"""
    r"""|finish_reason|extra_content|max_\w*tokens|(prompt|completion|input|output)_tokens|role)["']"""
)


def test_nothing_above_the_channel_spells_a_providers_field():
    files = [
        file
        for package in ("runs", "context", "tools")
        for file in (CHECKOUT / "wisp" / package).rglob("*.py")
    ]
    files.remove(CHECKOUT / "wisp/runs/content.py")  # Wisp's own API names its blocks as a provider does
    assert files and not {
        file: found for file in files if (found := PROVIDER_FIELDS.findall(file.read_text()))
    }
