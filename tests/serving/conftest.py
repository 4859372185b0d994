import logging
from contextlib import ExitStack

import pytest
from support.serving import run_server


@pytest.fixture
def start_server(caplog):
    """Yield a function that starts a server. The test fails if the server logs an error."""
    with ExitStack() as cleanup:
        yield lambda *args, **options: cleanup.enter_context(run_server(*args, **options))
    records = caplog.get_records("call") + caplog.records
    assert not [record for record in records if record.levelno >= logging.ERROR]
