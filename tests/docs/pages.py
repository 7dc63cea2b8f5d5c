from tests.helpers import ROOT


def page(name):
    return (ROOT / name).read_text(encoding="utf-8")
