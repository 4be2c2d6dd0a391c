"""HTTP/1.1 on h11 and anyio. Nothing here knows of Sessions, Runs or models.

h11 parses every head that comes in. Those that go out are written directly, which is much cheaper.
"""

import re

# Each header that goes out must match these. With a line break, whoever chose its text could write the rest.
HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
HEADER_VALUE = re.compile(r"[\t -~]*")
