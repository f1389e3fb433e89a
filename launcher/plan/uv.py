"""The shell text for a command that starts with `uv run`.

uv runs once on each machine, around the launcher, so all of its options keep their meaning.
"""

from ..spec import command_options as options
from ..spec.run import RunSpec
from . import python, shell
from .facts import Facts

_SCRIPT_PYTHON = "GPULAUNCH_SCRIPT_PYTHON"
_ONLY_FOR_RUN = (
    *("-w", "--with", "--with-editable", "--with-requirements", "--env-file", "--no-env-file"),
    *("--exact", "--isolated", "--no-project", "--no-sync", "--script"),
)


def words(spec: RunSpec) -> list[str]:
    """Return the words that run a program in uv's environment. `preamble` comes before them."""
    if not _has_own_dependencies(spec):
        return list(spec.command.uv)
    rest = options.without(spec.command.uv, "--script", "--no-project", "-p", "--python")
    return [*rest, "--no-project", "--python", shell.variable(_SCRIPT_PYTHON)]


def preamble(spec: RunSpec, machine: Facts) -> list[str]:
    if not spec.command.uv:
        return []
    lines = [_on_path(machine)]
    if _has_own_dependencies(spec):
        find = [spec.command.uv[0], "python", "find", "--script", spec.command.program[-1]]
        lines.append(f"{_SCRIPT_PYTHON}=$({shell.join(find)})")
    return lines


def for_setup(spec: RunSpec, machine: Facts) -> list[str]:
    """Return shell text that lets the user's set-up call uv, on a machine that has none yet."""
    if not spec.command.uv:
        return []
    return [_on_path(machine), f'uv() {{ {_install(spec, machine)} >&2 && command uv "$@"; }}']


def sync(spec: RunSpec, machine: Facts) -> str:
    """Return the script that gets uv and makes the environment."""
    program, _, *found = spec.command.uv
    lines = [f"{_install(spec, machine)} || exit"] if program == "uv" else []
    if _has_own_dependencies(spec):
        chosen = [*options.without(found, *_ONLY_FOR_RUN), "--script", spec.command.program[-1]]
        lines += [_on_path(machine), f"{shell.join([program, 'sync', *chosen])} || exit"]
    prefix = shell.join([*words(spec), *python.code("print(sys.prefix)")])
    folder, file = shell.quote(machine.uv), shell.quote(machine.uv_activation)
    return "\n".join(
        [
            *lines,
            *preamble(spec, machine),
            f"prefix=$({prefix}) || exit",
            f'ln -sfn "$prefix" {shell.quote(machine.uv_environment)}',
            f"""printf 'export PATH=%q/bin:"$PATH":%q\\n' "$prefix" {folder} >{file}""",
        ]
    )


def for_probe(spec: RunSpec, machine: Facts) -> list[str]:
    """Return shell text that enters uv's environment, or exits if that was a temporary one."""
    if not spec.command.uv:
        return []
    link, file = shell.quote(machine.uv_environment), shell.quote(machine.uv_activation)
    return [f"[ -d {link} ] || exit 0", f"source {file}", "echo uv"]


def _has_own_dependencies(spec: RunSpec) -> bool:
    return "--script" in spec.command.uv


def _install(spec: RunSpec, machine: Facts) -> str:
    return shell.join(["__gpulaunch_environment", "uv", "", machine.uv, spec.uv_source])


def _on_path(machine: Facts) -> str:
    return f'export PATH="$PATH":{shell.quote(machine.uv)}'
