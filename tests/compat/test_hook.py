"""The start-up hook, seen from new Python processes."""

import dataclasses
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from fairseq.dataclass.configs import CommonConfig, FairseqConfig

CHECKOUT = Path(__file__).resolve().parents[2]
WATCHING = "any(hasattr(finder, 'patches_fairseq') for finder in sys.meta_path)"
strict_dataclasses = pytest.mark.skipif(
    sys.version_info < (3, 11), reason="Python 3.10 accepts these defaults"
)


def python(code, *options, cwd=None, **environment):
    return subprocess.run(
        [sys.executable, *options, "-c", f"import sys\n{code}"],
        cwd=cwd,
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
    )


def test_the_hook_only_watches_until_fairseq_is_imported():
    result = python(
        f"import dataclasses; print({WATCHING}, dataclasses._get_field.__name__)\n"
        "print(*sorted(name for name in sys.modules if not '__editable__' in name "
        "and any(word in name for word in ('fairseq', 'torch', 'numpy', 'hydra'))))"
    )
    assert result.stdout.splitlines() == [
        "True _get_field",
        "_fairseq_ext_compat _fairseq_ext_compat.hook",
    ]


def test_the_off_switch_removes_the_hook():
    assert python(f"print({WATCHING})", FAIRSEQ_EXT_NO_COMPAT="1").stdout == "False\n"


@pytest.mark.slow
@strict_dataclasses
def test_the_off_switch_holds_for_require_fairseq():
    result = python(
        "from _fairseq_ext_compat import require_fairseq; require_fairseq()",
        FAIRSEQ_EXT_NO_COMPAT="1",
    )
    assert "mutable default" in result.stderr


@pytest.mark.slow
def test_importing_us_patches_fairseq_where_the_hook_did_not_run():
    # -S skips every .pth file, as if we were a bare checkout.
    result = python(
        "import site; site.sethelper()  # fairseq refers to the built-in `help`.\n"
        f"print({WATCHING}); import fairseq_ext, fairseq.data.data_utils as u\n"
        "print(*u.get_buckets([1, 2, 10, 20], 2), *sys.modules['fairseq']"
        "._fairseq_ext_patches)",
        "-S",
        PYTHONPATH=os.pathsep.join([str(CHECKOUT), *filter(None, sys.path)]),
    )
    lines = result.stdout.splitlines()
    assert result.returncode == 0, result.stderr
    assert lines[0] == "False"
    assert lines[-1].startswith("2 20 ") and "local-rank" in lines[-1]


@pytest.mark.parametrize("stray_folder", [False, True])
def test_without_fairseq_the_error_gives_the_fix(tmp_path, stray_folder):
    if stray_folder:
        (tmp_path / "fairseq").mkdir()
    result = python("import fairseq_ext", "-S", cwd=tmp_path, PYTHONPATH=str(CHECKOUT))
    assert result.stderr.strip().endswith("run: fairseq-ext setup")


@pytest.mark.skipif(not version("hydra-core").startswith("1.0."), reason="newer hydra")
def test_pytest_still_starts_beside_the_plug_in_of_fairseqs_hydra(tmp_path):
    code = "import pytest; pytest.main(['-q']); print('hydra.conf' in sys.modules)"
    assert python(code, cwd=tmp_path).stdout.endswith("True\n")


def test_fairseq_keeps_its_defaults_as_they_were_written():
    default = FairseqConfig.__dataclass_fields__["common"].default
    assert isinstance(default, CommonConfig)
    assert CommonConfig.__hash__ is None


@strict_dataclasses
def test_other_packages_keep_pythons_rule_on_defaults():
    with pytest.raises(ValueError, match="mutable default"):

        @dataclasses.dataclass
        class Mine:
            common: CommonConfig = CommonConfig()  # noqa: RUF009
