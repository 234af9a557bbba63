"""What a new user gets: the packages, the help, and the manual."""

import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest

from packages import unpack
from rig import CKPT, SOURCE

CLONE = ["restore", "--json", "--clone", "--from"]


def output_of(*command, **options):
    return subprocess.check_output([str(word) for word in command], text=True, **options)


def commands():
    return re.findall(r"^  ([a-z]+) ", output_of(CKPT, "--help").partition("Subcommands:")[2], re.M)


def assert_docs_name_only_what_it_has(tree):
    pages = [*(tree / "share/doc/ckpt").rglob("*.md"), tree / "share/man/man1/ckpt.1"]
    assert len(pages) > 20
    for page in pages:
        text = page.read_text().replace("\\-", "-")
        for link in re.findall(r"\]\((?!http)([^#)]+)", text):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"
        for path in re.findall(r"/usr/((?:share|lib|libexec)/ckpt/[\w./*-]*\w)", text):
            assert list(tree.glob(path)), f"{page.name} names {path}"
        of_source = r"(?<![\w/=.-])(?:bench|build|core|tests|tools|transport)/\S+"
        assert re.findall(of_source, text) == [], page.name


def assert_parts_have_its_version(tree):
    version = output_of(tree / "bin/ckpt", "--version").split()[1]
    (wheel,) = tree.glob("share/ckpt/*.whl")
    code = "import ckpt; print(ckpt.__version__)"
    printed = output_of(sys.executable, "-S", "-c", code, env={"PYTHONPATH": wheel}, cwd=tree)
    assert printed == version + "\n"
    chart = (tree / "share/ckpt/kubernetes/chart/Chart.yaml").read_text()
    assert f"\nversion: {version}\n" in chart
    assert f"\n## {version}\n" in (tree / "share/doc/ckpt/docs/changelog.md").read_text()


@pytest.mark.parametrize("generator", ["DEB", "TGZ"])
def test_a_package_saves_and_restores_from_wherever_it_is_unpacked(rig, generator):
    tree = unpack(rig, generator)
    assert_docs_name_only_what_it_has(tree)
    assert_parts_have_its_version(tree)
    ckpt = tree / "bin/ckpt"
    assert re.fullmatch(r"ckpt [\d.]+ \(format 2, protocol 2\)\n", output_of(ckpt, "--version"))
    assert f"{tree}/bin/../lib/ckpt/liburing" in output_of("ldd", ckpt)
    assert os.listdir(tree / "bin") == ["ckpt"]
    for file in (
        "man/man1/ckpt.1",
        "bash-completion/completions/ckpt",
        "zsh/vendor-completions/_ckpt",
    ):
        assert (tree / "share" / file).exists()
    for unit in ("serve", "arbiter"):
        assert (tree / f"lib/systemd/system/ckpt-{unit}.service").exists()

    notices = [tree / "share/doc/ckpt/licenses", *tree.glob("libexec/ckpt/criu/licenses")]
    for directory in notices:
        assert "GENERAL PUBLIC LICENSE" in (directory / "common-licenses/GPL-2").read_text()
    sources = "".join((directory / "SOURCES").read_text() for directory in notices)
    for library in tree.glob("libexec/ckpt/criu/lib/*"):
        package = re.search(rf"^{re.escape(library.name)} (\S+) https://", sources, re.M)[1]
        assert (notices[1] / package).stat().st_size > 0
    for library in tree.glob("lib/ckpt/*.so.*"):
        assert f"{library.name.partition('.')[0]}-dev https://" in sources

    job = rig.job()
    options = {"env": rig.env, "cwd": rig.root}
    output_of(ckpt, "save", "--pid", job.pid, "--to", "my snap/", "--stop", **options)
    job.reap()
    output_of(ckpt, "restore", "--from", "./my snap", **options)
    job.check()
    alias = tree / "libexec/ckpt/bin/cuda-checkpoint"
    assert output_of(alias, "--get-state", "-p", job.pid, **options) == "running\n"

    # A host that lacks one of its libraries, and a job whose /proc is not ckpt's.
    hosts = Path(re.search(r"=> (\S+libpugixml\S+)", output_of("ldd", CKPT))[1]).resolve()
    bare = ["unshare", "--mount", "sh", "-c", f'mount --bind /dev/null {hosts} && exec "$@"', "-"]
    clone = rig.adopt(
        json.loads(output_of(*bare, ckpt, *CLONE, "my snap", **options))["pid"], job.log
    )
    output_of(ckpt, "save", "--pid", clone.pid, "--to", "clone", "--stop", **options)
    assert not clone.alive()


@pytest.mark.unprivileged
def test_every_command_has_an_example_and_is_in_the_manual_with_all_its_options():
    pages = [(SOURCE / "tools/package/ckpt.1").read_text().replace("\\-", "-")]
    pages.append((SOURCE / "docs/commands.md").read_text())
    assert len(commands()) == 18
    for command in commands():
        text = output_of(CKPT, command, "--help")
        assert text == output_of(CKPT, "help", command)
        assert f"Example:\n  ckpt {command} " in text
        options = set(re.findall(r"^  (?:-.,)?(--[a-z-]+)", text, re.M)) - {"--help"}
        for page in pages:
            assert [word for word in (command, *options) if word not in page] == []


@pytest.mark.unprivileged
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("re", "restore resume recover"),
        ("--v", "--version"),
        ("save --st", "--stop"),
        ("run --to x --fr", "--fresh"),
        ("run -- ls --fr", ""),
        ("save --compress a", "auto always"),
    ],
)
def test_bash_completes(line, expected):
    script = f"""source {SOURCE}/tools/package/ckpt.bash
        COMP_WORDS=(ckpt {line}); COMP_CWORD={len(line.split())}
        _ckpt {CKPT} "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; echo "${{COMPREPLY[*]}}" """
    assert output_of("bash", "-c", script).strip() == expected


@pytest.mark.parametrize(
    ("variable", "redraws"), [({"NO_COLOR": "1"}, True), ({"TERM": "dumb"}, False)]
)
def test_a_terminal_gets_no_colour_and_a_dumb_one_no_escapes(rig, variable, redraws):
    job = rig.job(gpu="100M")
    rig.set("copy-delay-us", 5_000)
    ours, theirs = pty.openpty()
    rig.callback(os.close, ours)
    rig.callback(os.close, theirs)
    arguments = ["save", "--pid", job.pid, "--to", rig.path(), "--verbose"]
    env = {"TERM": "xterm"} | variable
    assert rig.spawn(*arguments, stdout=theirs, stderr=theirs, env=env).wait(30) == 0
    assert set(re.findall(rb"\x1b\[[\d;]*.", os.read(ours, 1 << 16))) == (
        {b"\x1b[K"} if redraws else set()
    )
