"""Kubernetes objects, checked by the models of its own client."""

import re

import yaml

IMAGE = {"image": "vllm:1", "command": ["vllm", "--host", "{host}", "--port", "{port}"]}
TWO_MODELS = {
    "workloads": [{"model": "a", "rate": 9}, {"model": "b", "rate": 9}],
    "models": {"a": IMAGE, "b": IMAGE},
}


def gpu(node, size="1g", **counts):
    """With this many slices for each model."""
    return {"node": node, "slices": [{"slice": size, "count": n, "models": m} for m, n in counts.items()]}


def documents(file, *kinds):
    """By name."""
    items = yaml.load_all(file.read_text(), Loader=yaml.CSafeLoader)
    return {item["metadata"]["name"]: item for item in items if item["kind"] in kinds}


def commands(folder):
    return re.findall(r"^ +\$ (.*)", (folder / "README.md").read_text(), re.MULTILINE)


def check_model(value, kind, place):
    """Refuse unknown keys and wrong types, which the client's own deserialiser lets pass."""
    from kubernetes import client

    if match := re.fullmatch(r"(?i)list\[(.+)\]", kind):
        assert isinstance(value, list), place
        return [check_model(item, match[1], f"{place}[]") for item in value]
    if match := re.fullmatch(r"(?i)dict[(\[]str, (.+)[)\]]", kind):
        return {key: check_model(item, match[1], f"{place}.{key}") for key, item in value.items()}
    if kind in ("str", "int", "bool", "object"):
        assert type(value).__name__ == kind or (kind == "object" and type(value) in (str, int)), place
        return value
    model = getattr(client, kind)
    names = {key: name for name, key in model.attribute_map.items()}
    assert set(value) <= set(names), f"{place} has {set(value) - set(names)}"
    # The constructor refuses a required field that is missing.
    return model(
        **{names[k]: check_model(v, model.openapi_types[names[k]], f"{place}.{k}") for k, v in value.items()}
    )


def objects(folder):
    """Each valid object of a Kubernetes deployment, by kind and name."""
    found = {}
    for path in sorted(set(folder.glob("*.yaml")) - {folder / "scenario.yaml"}):
        for document in yaml.safe_load_all(path.read_text()):
            # KEDA's kinds are not in the client.
            if path.name != "autoscale.yaml":
                kind = (
                    "ResourceV1ResourceClaim"
                    if document["kind"] == "ResourceClaim"
                    else f"V1{document['kind']}"
                )
                check_model(document, kind, path.name)
            assert re.fullmatch(r"[a-z][a-z0-9-]{0,61}[a-z0-9]", document["metadata"]["name"])
            found[document["kind"], document["metadata"]["name"]] = document
    return found
