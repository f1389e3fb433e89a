"""Instances after their launch."""

import time
from itertools import groupby

from ..cloud import Refusal
from .backend import ACCOUNT
from .common import clash, filtered, invalid, tag_list

_CODES = {"pending": 0, "running": 16, "shutting-down": 32, "terminated": 48}
_CODES |= {"stopping": 64, "stopped": 80}
_REASONS = {
    "user": ("Client.UserInitiatedShutdown", "User initiated shutdown"),
    "shutdown": ("Client.InstanceInitiatedShutdown", "Instance initiated shutdown"),
    "reclaimed": ("Server.SpotInstanceTermination", "Spot instance termination"),
    "failed": ("Server.InsufficientInstanceCapacity", "Insufficient capacity"),
    "bad-key": ("Client.InternalError", "Client error on launch"),
    "disk-quota": ("Client.VolumeLimitExceeded", "Volume limit exceeded"),
}
_FILTERS = {
    "instance-id": "InstanceId",
    "instance-state-name": "State.Name",
    "instance-type": "InstanceType",
    "client-token": "ClientToken",
    "availability-zone": "Placement.AvailabilityZone",
    "placement-group-name": "Placement.GroupName",
    "instance.group-id": "SecurityGroups.GroupId",
}


class Instances:
    def instance(self, region, id):
        return self._look_up(region, [id])[0]

    def forget_terminated(self):
        """As AWS does after about an hour."""
        self.settle()
        for instance in self.instances.values():
            instance.details["forgotten"] = instance.state == "terminated"

    def state_changed(self, instance):
        details = instance.details
        if details["reserved"] and instance.state in ("stopping", "shutting-down"):
            details["reserved"]["AvailableInstanceCount"] += 1
            details["reserved"] = None
        if instance.state == "pending":
            instance.launched_at = time.time()  # LaunchTime is that of the latest start.
        if instance.state == "terminated":
            self._detach(instance)
        self.assign_public_address(instance)

    def assign_public_address(self, instance):
        """An elastic address on the primary interface takes the place of the automatic one."""
        details = instance.details
        primary = [interface["NetworkInterfaceId"] for interface in details["interfaces"][:1]]
        elastic = [a for a in self.addresses.values() if a.get("NetworkInterfaceId") in primary]
        if elastic or instance.state in ("stopped", "terminated"):
            if automatic := details.pop("automatic", None):
                self.free_address(automatic)
        elif (
            details["wants_address"] and instance.state == "running" and "automatic" not in details
        ):
            details["automatic"] = self.public_address()
        details["address"] = elastic[0]["PublicIp"] if elastic else details.get("automatic")
        private = any(self.is_private_subnet(i["SubnetId"]) for i in details["interfaces"][:1])
        instance.public_ip = None if private else details["address"]
        if instance.host and instance.living:
            instance.host.set_network(instance.public_ip, self.rules(instance))

    def api_describe_instances(self, call):
        ids = call.params.get("InstanceIds")
        if ids and "MaxResults" in call.params:
            raise clash("The parameter instancesSet cannot be used with the parameter maxResults")

        def list_all():
            named = self._look_up(call.region, ids or [])
            found = named or [
                i for i in self.listing(call.region) if not i.details.get("forgotten")
            ]
            # AWS promises no order.
            rows = [self.describe_instance(instance) for instance in reversed(found)]
            return filtered(rows, call.params, _FILTERS)

        page = self.page(call, "Reservations", list_all)
        page["Reservations"] = [
            {"ReservationId": id, "OwnerId": ACCOUNT, "Instances": list(rows)}
            for id, rows in groupby(page["Reservations"], lambda row: row["reservation_id"])
        ]
        return page

    def api_terminate_instances(self, call):
        return {"TerminatingInstances": self._change(self._named_instances(call), self.terminate)}

    def api_stop_instances(self, call):
        instances = self._named_instances(call, "running", "stopping", "stopped")
        if any(instance.market == "spot" for instance in instances):
            message = "You can't stop a Spot Instance that belongs to a one-time request."
            raise Refusal("UnsupportedOperation", message)
        return {"StoppingInstances": self._change(instances, self.stop)}

    def api_start_instances(self, call):
        instances = self._named_instances(call, "pending", "running", "stopped")
        if stopped := [instance for instance in instances if instance.state == "stopped"]:
            self.check_launch(stopped[0].type, stopped[0].zone, stopped[0].market, len(stopped))
        return {
            "StartingInstances": self._change(instances, lambda i: i in stopped and self.start(i))
        }

    def api_reboot_instances(self, call):
        for instance in self._named_instances(call, "running"):
            self.reboot(instance)

    def describe_reservation(self, instances):
        rows = [self.describe_instance(instance) for instance in reversed(instances)]
        return {"ReservationId": rows[0]["reservation_id"], "OwnerId": ACCOUNT, "Instances": rows}

    def describe_instance(self, instance):
        details, request = instance.details, instance.details["request"]
        row = {
            "InstanceId": instance.id,
            "InstanceType": instance.type,
            "ImageId": request["ImageId"],
            "AmiLaunchIndex": 0 if self.equal_launch_indexes else details["index"],
            "ClientToken": request.get("ClientToken", ""),
            "LaunchTime": instance.launched_at,
            "State": _state(instance),
            "Placement": {
                "AvailabilityZone": instance.zone,
                "GroupName": details["placement"] or "",
            },
            "InstanceLifecycle": None if instance.market == "on-demand" else instance.market,
            "CapacityReservationId": (details["reserved"] or {}).get("CapacityReservationId"),
            "IamInstanceProfile": details["profile"],
            "MetadataOptions": request.get("MetadataOptions"),
            "RootDeviceName": details["root_device"],
            "BlockDeviceMappings": [
                {"DeviceName": link["Device"], "Ebs": link}
                for volume in details["volumes"]
                for link in volume["Attachments"]
            ],
            "NetworkInterfaces": details["interfaces"][::-1],  # The primary need not come first.
            "SecurityGroups": [],
            "PublicIpAddress": details.get("address"),
            "Tags": tag_list(instance.tags) or None,
            "reservation_id": details["reservation_id"],
        }
        if instance.reason:
            code, text = _REASONS[instance.reason]
            row["StateReason"] = {"Code": code, "Message": f"{code}: {text}"}
            who = "User" if instance.reason in ("user", "shutdown") else "Service"
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(instance.ended_at))
            row["StateTransitionReason"] = f"{who} initiated ({when} GMT)"
        for primary in details["interfaces"][:1]:
            row |= {key: primary[key] for key in ("SubnetId", "VpcId", "PrivateIpAddress")}
            row["SecurityGroups"] = primary["Groups"]
            if address := details.get("address"):
                row["NetworkInterfaces"][-1] = primary | {"Association": {"PublicIp": address}}
        return row

    def _look_up(self, region, ids):
        if malformed := [id for id in ids if not id.startswith("i-")]:
            raise Refusal("InvalidInstanceID.Malformed", f'Invalid id: "{malformed[0]}"')
        here = (i for i in self.instances.values() if i.region == region)
        known = {i.id: i for i in here if not i.unlisted and not i.details.get("forgotten")}
        if unknown := ", ".join(id for id in ids if id not in known):
            self.listing(region)  # It counts towards the lag.
            raise Refusal("InvalidInstanceID.NotFound", f"The IDs '{unknown}' do not exist")
        return [known[id] for id in ids]

    def _named_instances(self, call, *states):
        """One bad id, or one instance in another state, fails the whole call."""
        ids = call.params.get("InstanceIds", [])
        if not 1 <= len(ids) <= 1000:
            raise invalid("Name between 1 and 1000 instances.")
        instances = self._look_up(call.region, ids)
        for instance in instances:
            if states and instance.state not in states:
                message = f"The instance '{instance.id}' is not in a state that allows this."
                raise Refusal("IncorrectInstanceState", message)
        return instances

    def _change(self, instances, change):
        rows = [{"InstanceId": i.id, "PreviousState": _state(i)} for i in instances]
        for row, instance in zip(rows, instances, strict=True):
            change(instance)
            row["CurrentState"] = _state(instance)
        return rows

    def _detach(self, instance):
        for address in self.addresses.values():
            if address.get("InstanceId") == instance.id:
                self.dissociate(address)
        for volume in instance.details["volumes"]:
            volume["State"] = "available"
            if volume["Attachments"].pop()["DeleteOnTermination"]:
                del self.volumes[volume["VolumeId"]]
        for interface in instance.details["interfaces"]:
            if interface.pop("Attachment")["DeleteOnTermination"]:
                del self.interfaces[interface["NetworkInterfaceId"]]
        instance.details["interfaces"] = []


def _state(instance):
    return {"Code": _CODES[instance.state], "Name": instance.state}
