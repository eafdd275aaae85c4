import shutil

import pytest

from kit import pages


@pytest.fixture(scope="module")
def browser():
    with pages.chromium() as launched:
        yield launched


@pytest.fixture
def page(browser):
    with pages.watched_page(browser) as opened:
        yield opened


@pytest.fixture
def run(project, unbroken):
    shutil.copytree(unbroken.out, project.out)
    return project.out
