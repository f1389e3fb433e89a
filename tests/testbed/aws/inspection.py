"""What EC2 tells of a running instance: its place in the network, and its console."""

import base64

from .common import clash, invalid

_WITH_TOPOLOGY = ("p3dn.", "p4d.", "p4de.", "p5.48", "p5e.", "p5en.", "p6-", "g6e.", "g7e.")


class Inspection:
    # The network nodes of a request's instances, from the top layer down, by launch index.
    topology = (("nn-a", "nn-b", "nn-c"),)

    def api_describe_instance_topology(self, call):
        ids = call.params.get("InstanceIds", [])
        if ids and "MaxResults" in call.params:
            raise clash("The parameter instancesSet cannot be used with the parameter maxResults")
        if len(ids) > 100:
            raise invalid("Name at most 100 instances.")

        def list_all():
            return [
                {
                    "InstanceId": i.id,
                    "NetworkNodes": self.topology[i.details["index"] % len(self.topology)],
                }
                for i in reversed(self._look_up(call.region, ids) or self.listing(call.region))
                if i.state == "running" and i.type.startswith(_WITH_TOPOLOGY)
            ]

        call.params.setdefault("MaxResults", 20)
        return self.page(call, "Instances", list_all, (1, 100))

    def api_get_console_output(self, call):
        """Without `Latest` it has what was posted after a change of state, which lags."""
        instance = self.instance(call.region, call.params["InstanceId"])
        text = self.console_of(instance) if call.params.get("Latest") else ""
        output = base64.b64encode(text.encode()[-65536:]).decode()
        return {"InstanceId": instance.id, "Output": output or None}
