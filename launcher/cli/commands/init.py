"""gpulaunch init"""

import json
from collections.abc import Sequence
from dataclasses import asdict

import click

from ...clouds import registry
from ...clouds.roles import Grants, OwnerRoles, Role
from ...errors import UsageError
from ...spec import kinds, storage
from ...spec.document import Value
from .. import accounts, console, options


@click.command()
@click.option(
    "--cloud", metavar="|".join(registry.ACCOUNTS), help="[default: the one with credentials here]"
)
@click.option("--data", metavar="URL", multiple=True, help="Let machines read this. Repeatable.")
@click.option(
    "--checkpoint-store", metavar="URL", multiple=True, help="Let them write here. Repeatable."
)
@click.option(
    "--role", metavar="NAME", multiple=True, help="Allow runs with this --role. Repeatable."
)
@click.option("--shared-fs", is_flag=True, help="Allow runs with --shared-fs.")
@click.option("--owner", metavar="NAME", help="Whose roles these are. [default: yours]")
@click.option("--print", "only_print", is_flag=True, help="Only print an administrator's commands.")
@options.as_json
@options.yes
def init(
    cloud: str | None,
    data: Sequence[str],
    checkpoint_store: Sequence[str],
    role: Sequence[str],
    shared_fs: bool,
    owner: str | None,
    only_print: bool,
    as_json: bool,
    yes: bool,
) -> None:
    """Make the role with which a controller replaces and releases your machines.

    With --data or --checkpoint-store, also make one for the machines, to pass to runs as --role.
    Roles cost nothing. Run it again to allow more: what was allowed before stays so.
    """
    cloud = _only_cloud(cloud)
    rental = accounts.rental({"owner": owner}, cloud)
    own_roles = [Value.of(name, "--role") for name in (*role, *filter(None, [rental.role]))]
    grants = Grants(
        data=_addresses("--data", data, cloud),
        stores=_addresses("--checkpoint-store", checkpoint_store, cloud),
        roles=[_literal(value, kinds.LINE.parse(value)) for value in own_roles],
        shared_fs=shared_fs,
    )
    roles = registry.roles(cloud)
    owner = roles.owner(rental)
    plan = roles.plan(owner, grants)
    result = {
        "cloud": cloud,
        "owner": owner,
        "roles": {each.holder: each.name for each in plan},
        "requests": list(map(asdict, roles.requests(plan))),
        "user_policy": roles.user_policy(plan),
    }
    if only_print:
        return console.report(as_json, result, _script(roles, plan, owner))
    console.confirm(f"this makes roles on {cloud}:", _summary(plan), "Make them?", yes)
    roles.make(plan)
    lines = [f"Runs on {cloud} now get a controller, with the role {plan[-1].name}."]
    lines += [f"For the buckets, give runs: --role {each.name}" for each in plan[:-1]]
    console.report(as_json, result, "\n".join(lines))


def _only_cloud(named: str | None) -> str:
    names = [account.name for account, _ in accounts.each({"cloud": named})]
    if len(names) > 1:
        raise UsageError(f"{' and '.join(names)} have credentials here", "Choose one with --cloud.")
    return names[0]


def _addresses(flag: str, texts: Sequence[str], cloud: str) -> list[str]:
    start = f"{registry.capabilities(cloud).bucket_scheme}://"
    found = []
    for text in texts:
        value = Value.of(text, flag)
        if not text.startswith(start):
            raise value.error(f"a role on {cloud} can reach only {start}BUCKET/FOLDER")
        found.append(_literal(value, storage.split_checksum(storage.source(value))[0]))
    return list(dict.fromkeys(found))


def _literal(value: Value, text: str) -> str:
    if {"*", "?", "$"} & set(text):
        raise value.error("in a policy, *, ? and $ would match other names too")
    return text


def _summary(plan: Sequence[Role]) -> list[str]:
    lines = []
    for role in plan:
        lines.append(f"{role.name}, with which {role.holder} may")
        lines += [f"  {policy.purpose}" for policy in role.policies]
    return lines


def _script(roles: OwnerRoles, plan: Sequence[Role], owner: str) -> str:
    """Return a shell script for the cloud's own CLI."""
    head = ["This makes:", *_summary(plan), "An error that something exists already does no harm."]
    tail = [f"The user {owner} also needs this policy:", json.dumps(roles.user_policy(plan))]
    commands = map(roles.shell_command, roles.requests(plan))
    return "\n\n".join([_comment(head), *commands, _comment(tail)])


def _comment(lines: Sequence[str]) -> str:
    return "\n".join(f"# {line}" for line in lines)
