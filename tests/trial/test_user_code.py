"""Find the user's own code, and what its objects refer to."""

import random
from typing import TypeVar

from sweep.trial.state.dataset_state import generators_in
from sweep.trial.state.user_code import is_users_file


def test_a_package_that_pip_put_beside_the_users_code_is_a_library(tmp_path, monkeypatch):
    for name in ("library/parts/core.py", "single.py", "train.py", "models/net.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "library-1.0.dist-info").mkdir()
    listed = "../../bin/tool,,\nlibrary/parts/core.py,sha256=a,1\nsingle.py,sha256=a,1\n"
    (tmp_path / "library-1.0.dist-info/RECORD").write_text(listed)
    monkeypatch.syspath_prepend(tmp_path)
    own = {each.name for each in tmp_path.rglob("*.py") if is_users_file(str(each))}
    assert own == {"train.py", "net.py"}


def test_an_object_that_hides_its_attributes_does_not_end_the_search():
    class Hiding:
        @property
        def __dict__(self):
            raise AttributeError

    generator = random.Random()
    assert list(generators_in([Hiding(), TypeVar("T"), {"own": generator}])) == [generator]
