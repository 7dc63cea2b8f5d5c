"""The examples of the release's manual and of today's run, and give what their pages say."""

import pytest

from tests.promises.manual import manuals, reader

PAGES = manuals.to_run(manuals.PAGES)


@pytest.mark.slow
@pytest.mark.parametrize("path", PAGES)
def test_a_page_runs(path, folder):
    reader.follow(PAGES[path])
