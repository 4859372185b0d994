"""Command-line option types that several commands share."""

from typing import Annotated

from cyclopts import Parameter

# An option with several values, as in `--classes car bus`.
StringList = Annotated[list[str] | None, Parameter(consume_multiple=True)]
PathOrDash = Annotated[str | None, Parameter(allow_leading_hyphen=True)]

CLASS_OPTIONS = {"classes": StringList, "rename": StringList}
