"""Writes the JSON Schema of job files: .venv/bin/python scripts/schema.py

Each key is a row of the settings table, whose kind names one of the forms here.
tests/spec/test_schema.py gives the same values to each key's parser and to its form.
"""

import json
import re
from pathlib import Path

from gpulaunch.spec import kinds, limits, settings, sweep, units
from gpulaunch.spec.run import CLOUDS, LAUNCHERS, NCCL_PRESETS

FILE = Path(__file__).parents[1] / "launcher/spec/job.schema.json"
TABLE = settings.TABLE | sweep.TABLE

# An editor sees a number or a boolean where gpulaunch sees the text as written.
SCALAR = ["string", "number", "boolean"]
COUNT = r"\+?[0-9]+(?:\.0)?"


def any_case(*words):
    """Match any of the words in any letter case, for which JSON Schema has no flag."""

    def letter(found):
        return "[-_]" if found[0] in "-_" else f"[{found[0].upper()}{found[0].lower()}]"

    return "(?:" + "|".join(re.sub("[-_A-Za-z]", letter, word) for word in words) + ")"


def text(pattern, *examples):
    form = {"type": "string", "pattern": rf"^\s*(?:{pattern})\s*$"}
    return form | {"examples": examples} if examples else form


def either(*forms):
    return {"anyOf": list(forms)}


def matching(pattern):
    return {"type": SCALAR, "pattern": pattern, "minimum": 0}


def several(form):
    return either(form, {"type": "array", "items": form})


def choice(words):
    return either({"enum": list(words)}, text(any_case(*words)))


def whole(least, most, pattern=COUNT):
    return either({"type": "integer", "minimum": least, "maximum": most}, text(pattern))


def amount(pattern):
    figure = {"type": "number", "exclusiveMinimum": 0, "maximum": limits.LARGEST_AMOUNT}
    return either(figure, text(rf"\$?\s*(?:{pattern})"), OFF)


TEXT = {"type": SCALAR}
FILLED = {"type": SCALAR, "minLength": 1}
OFF = either({"const": False}, text(any_case(*kinds.OFF), "off"))
TIME = text(rf"(?:{units.FIGURE}\s*{any_case(*units.SECONDS)}\s*)+", "30m", "1h30m", "2d")
DECIMAL = rf"{units.FIGURE}|[0-9]+\."
WORD = r"[A-Za-z0-9][A-Za-z0-9_.-]*"
VARIABLE = "^[A-Za-z_][A-Za-z0-9_]*"
SIGNALS = [*(name.removeprefix("SIG") for name in kinds.STOP_SIGNALS), "none"]

FORMS = {
    "name": matching(r"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"),
    "script": several(TEXT),
    "cloud": choice(CLOUDS),
    "launcher": choice(LAUNCHERS),
    "nccl_preset": choice(NCCL_PRESETS),
    "machines": whole(1, limits.MOST_MACHINES, rf"{COUNT}(?:\s*:\s*{COUNT})?"),
    "workers": whole(1, limits.MOST_WORKERS),
    "count": whole(0, limits.LARGEST_NUMBER),
    "cards": whole(1, 64),
    "bandwidth": whole(0, 100),
    "switch": either({"type": "boolean"}, {"enum": [0, 1]}, text(any_case(*units.SWITCHES))),
    "size": either(
        {"const": 0}, text(rf"0|{units.FIGURE}\s*(?:[KkMmGgTt][Ii]?[Bb]?|[Bb])", "500MB", "2GiB")
    ),
    "disk_size": either(
        {"type": "number", "minimum": 1, "maximum": 65_536},
        text(rf"{units.FIGURE}\s*(?:[GgTt](?:[Ii]?[Bb])?)?", "500GB", "2TB"),
    ),
    "time": TIME,
    "time_limit": either(TIME, OFF),
    "price": amount(DECIMAL),
    "cost": amount(rf"{DECIMAL}|[1-9][0-9]{{0,2}}(?:,[0-9]{{3}})+(?:\.[0-9]*)?"),
    "gpus": either(
        {"type": "integer", "minimum": 1, "maximum": 99},
        text(r"[A-Za-z][-\w\s]{0,63}(?::\s*(?:[1-9][0-9]?)?)?|[1-9][0-9]?", "H100:8")
        | {"not": text(any_case(*filter(str.isalpha, units.SWITCHES)))},
    ),
    "signal": text(f"{any_case('SIG')}?{any_case(*SIGNALS)}", *kinds.STOP_SIGNALS),
    "env": either(
        {"type": "object", "propertyNames": {"pattern": f"{VARIABLE}$"}}
        | {"additionalProperties": TEXT},
        several({"type": "string", "pattern": f"{VARIABLE}="}),
    ),
    "tags": either(
        {"type": "object", "additionalProperties": TEXT},
        several({"type": "string", "pattern": "^[^=]+="}),
    ),
    "variables": several({"type": ["string", "boolean"], "pattern": f"{VARIABLE}$"}),
    "paths": several(FILLED),
    "names": several(matching(rf"^\s*{WORD}\s*(?:,\s*{WORD}\s*)*$")),
    "ranges": several(text(r"[0-9./,\s]+", "203.0.113.0/24")),
    "login": matching(f"^{WORD}$"),
    "owner": TEXT | {"pattern": r"^[A-Za-z0-9_.@+=-]{1,64}$"},
    "download": {"type": "string", "pattern": "^(?:https?|file)://"},
    "urls": several(text(r"(?:[A-Za-z][A-Za-z0-9]*://\S*\s*)+", "https://example.com/hook")),
    "mirror": {"type": "string", "pattern": "^https?://[!-~]+$"},
    "store": {"type": "string", "pattern": f"^(?:s3://|oss://|{any_case('none', 'off')}?$)"},
    "subfolder": FILLED | {"not": {"type": "string", "pattern": r"^(?:[/~]|\.\.(?:/|$))"}},
    "full_path": {"type": "string", "pattern": "^(?:/|~(?:/|$))"},
    "grid": either(
        {"type": "object", "additionalProperties": several(TEXT)},
        several({"type": "string", "pattern": "^[^=]+="}),
    ),
    "trials": several({"type": "object", "minProperties": 1, "additionalProperties": TEXT}),
    "parallel": whole(1, sweep.MOST_PARALLEL),
    "text": TEXT,
    "filled_text": FILLED,
}


def schema():
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "A gpulaunch job file",
        "type": ["object", "null"],
        "properties": {
            key: {
                "description": row.help,
                **either({"$ref": f"#/definitions/{row.kind.form}"}, {"type": "null"}),
            }
            for key, row in TABLE.items()
        },
        "patternProperties": {
            f"^(?!{key}$){any_case(key)}$": {"$ref": f"#/properties/{key}"} for key in TABLE
        },
        "additionalProperties": False,
        "definitions": FORMS,
    }


def contents():
    return json.dumps(schema(), indent=1) + "\n"


if __name__ == "__main__":
    FILE.write_text(contents())
