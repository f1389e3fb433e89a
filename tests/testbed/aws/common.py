"""Ids, tags and filters, which all of EC2's resources have."""

import secrets

from ..cloud import Refusal
from ..cloud.policies import like


def new_id(prefix):
    return f"{prefix}-0{secrets.token_hex(8)}"


def invalid(message):
    return Refusal("InvalidParameterValue", message)


def clash(message):
    return Refusal("InvalidParameterCombination", message)


def tag_list(tags):
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tag_dict(tags):
    return {tag["Key"]: tag.get("Value", "") for tag in tags or ()}


def checked_tags(tags, present=()):
    found = tag_dict(tags)
    if len(found) < len(tags):
        raise invalid("Duplicate tag key specified.")
    if len({*found, *present}) > 50:
        raise Refusal("TagLimitExceeded", "The maximum number of Tags has been reached.")
    for key, value in found.items():
        if not 0 < len(key) <= 128 or len(value) > 256 or key.startswith("aws:"):
            raise invalid(f"The tag '{key}' is too long, empty or reserved.")
    return found


def requested_tags(params, *kinds):
    """The tags for each of these kinds of resource; naming another kind is refused."""
    found = {kind: {} for kind in kinds}
    for entry in params.get("TagSpecifications", []):
        kind = entry.get("ResourceType")
        if kind not in kinds or found[kind]:
            raise invalid(f"'{kind}' is not a valid taggable resource type for this operation.")
        if not entry.get("Tags"):
            raise invalid("Tag specification must have at least one tag")
        found[kind] = checked_tags(entry["Tags"])
    return found


def filtered(items, params, paths):
    """`paths` leads from each filter's name to a field, as in {"state": "State.Name"}."""
    filters = params.get("Filters", [])
    if sum(len(entry.get("Values", [])) for entry in filters) > 200:
        raise Refusal("FilterLimitExceeded", "The maximum number of filter values is 200")
    for entry in filters:
        name, wanted = entry["Name"], entry.get("Values")
        if not wanted:
            raise invalid(f"The filter '{name}' has no value.")
        if name not in paths and not name.startswith(("tag:", "tag-key")):
            raise NotImplementedError(f"the filter {name} is not simulated")
        items = [
            item
            for item in items
            if any(
                like(value, pattern) for value in _values(item, name, paths) for pattern in wanted
            )
        ]
    return items


def _values(item, name, paths):
    tags = tag_dict(item.get("Tags"))
    if name == "tag-key":
        return list(tags)
    if name.startswith("tag:"):
        return [tags[name[4:]]] if name[4:] in tags else []
    nodes = [item]
    for key in paths[name].split("."):
        found = [node[key] for node in nodes if node.get(key) is not None]
        nodes = [part for node in found for part in (node if isinstance(node, list) else [node])]
    return [str(node).lower() if isinstance(node, bool) else str(node) for node in nodes]
