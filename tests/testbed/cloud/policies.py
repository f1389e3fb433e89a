"""Whether policies allow a request. IAM and RAM share this much of their language."""

import re


def allows(documents, action, resource, context):
    """It takes a statement that allows it, and none that denies it."""
    effects = set()
    for statement in (s for document in documents for s in listed(document["Statement"])):
        assert statement.keys() <= {"Sid", "Effect", "Action", "Resource", "Condition"}
        if (
            any(like(action.lower(), a.lower()) for a in listed(statement["Action"]))
            and any(like(resource, pattern) for pattern in listed(statement["Resource"]))
            and all(
                _holds(operator, context.get(key), listed(wanted))
                for operator, tests in statement.get("Condition", {}).items()
                for key, wanted in tests.items()
            )
        ):
            effects.add(statement["Effect"])
    return effects == {"Allow"}


def trusts(document, service):
    """Whether a role's trust policy lets this service assume it."""
    return any(
        (statement["Effect"], listed(statement["Action"])) == ("Allow", ["sts:AssumeRole"])
        and service in listed(statement["Principal"].get("Service", []))
        for statement in listed(document["Statement"])
    )


def like(value, pattern):
    """With the wildcards * and ?."""
    return bool(re.fullmatch(re.escape(pattern).replace(r"\*", ".*").replace(r"\?", "."), value))


def listed(value):
    return value if isinstance(value, list) else [value]


def _holds(operator, value, wanted):
    if operator == "Null":
        return (value is None) == (str(wanted[0]).lower() == "true")
    quantifier, _, operator = operator.rpartition(":")
    negated = "Not" in operator
    if value is None:
        lenient = operator.endswith("IfExists") or (negated and not quantifier)
        return lenient or quantifier == "ForAllValues"
    compare = {"StringEquals": str.__eq__, "StringLike": like, "ArnLike": like}[
        operator.removesuffix("IfExists").replace("Not", "")
    ]
    results = [any(compare(one, other) for other in wanted) != negated for one in listed(value)]
    return all(results) if quantifier == "ForAllValues" else any(results)
