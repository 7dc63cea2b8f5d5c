"""The examples of the release's manual and of today's run, and give what their pages say."""

import pytest

from tests.promises.manual import manuals, reader

pytestmark = pytest.mark.slow

PAGES = manuals.to_run(manuals.PAGES)
WITH_CLAIMS = [path for path, page in PAGES.items() if any(map(reader.checks_of, page))]


@pytest.mark.parametrize("path", WITH_CLAIMS)
def test_a_page_runs_and_its_claims_hold(path, folder):
    reader.follow(PAGES[path])


@pytest.mark.usefixtures("unoptimized_programs")
@pytest.mark.parametrize("path", [path for path in PAGES if path not in WITH_CLAIMS])
def test_a_page_runs(path, folder):
    reader.follow(PAGES[path])
