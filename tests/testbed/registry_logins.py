"""Stand-ins for the services that give a machine's role a login for ECR, or for Alibaba's registry.

They check each signature, with botocore's signer and with the simulated Alibaba Cloud's check.
"""

import base64
import json
import secrets
from urllib.parse import parse_qsl

from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from .aliyun.wire import check_signature
from .cloud.http import Reply
from .containers import ACR, ECR, LOGIN

_PORT = 8170
_ID, _SECRET, _TOKEN = "role-id", "role/secret+", "role/token="


class RegistryLogins:
    """Gives a cloud's later machines the role "trainer". Each login is good until the next."""

    def __init__(self, cloud, registry):
        self.is_allowed = True
        self.given = 0
        self._registry = registry
        self.name, folder, variable, self._answer = {
            "aws": (ECR, "iam", "AWS_ENDPOINT_URL_ECR", self._ecr),
            "aliyun": (ACR, "ram", "ALIBABA_CLOUD_CR_ENDPOINT", self._acr),
        }[cloud.name]
        keys = {"AccessKeyId": _ID, "SecretAccessKey": _SECRET, "AccessKeySecret": _SECRET}
        keys |= {"Token": _TOKEN, "SecurityToken": _TOKEN}
        path = f"{folder}/security-credentials/"

        def give_role(instance):
            instance.metadata.facts |= {path: "trainer", f"{path}trainer": json.dumps(keys)}
            instance.metadata.add_service(
                _PORT, self._answer, {variable: f"http://127.0.0.1:{_PORT}"}
            )

        cloud.give_role = give_role

    def _new_login(self, user):
        self.given += 1
        password = secrets.token_hex()
        self._registry.accept(LOGIN, (user, password))
        return user, password

    def _ecr(self, request):
        headers = {key.lower(): value for key, value in request.headers.items()}
        names = headers["authorization"].split("SignedHeaders=")[1].split(",")[0].split(";")
        url, signed = f"http://{headers['host']}{request.path}", {k: headers[k] for k in names}
        again = AWSRequest(request.method, url, signed, request.body)
        again.context["timestamp"] = headers["x-amz-date"]
        signer = SigV4Auth(Credentials(_ID, _SECRET), "ecr", "us-east-1")
        text = signer.string_to_sign(again, signer.canonical_request(again))
        assert headers["authorization"].endswith(f"Signature={signer.signature(text, again)}")
        assert signed["x-amz-security-token"] == _TOKEN
        assert (
            signed["x-amz-target"] == "AmazonEC2ContainerRegistry_V20150921.GetAuthorizationToken"
        )
        if not self.is_allowed:
            return _json(400, {"__type": "AccessDeniedException", "message": "not authorized"})
        token = base64.b64encode(":".join(self._new_login("AWS")).encode()).decode()
        return _json(200, {"authorizationData": [{"authorizationToken": token}]})

    def _acr(self, request):
        fields = dict(parse_qsl(request.body.decode()))
        check_signature(request.method, fields, _SECRET)
        assert (fields["SecurityToken"], fields["RegionId"]) == (_TOKEN, "cn-hangzhou")
        if not self.is_allowed:
            return _json(200, {"IsSuccess": False, "Code": "AUTHENTICATION_FAILED"})
        if fields["Action"] == "ListInstance":
            instances = [
                {"InstanceName": name, "InstanceId": f"cri-{name}"} for name in ("teams", "team")
            ]
            return _json(200, {"IsSuccess": True, "Instances": instances})
        assert (fields["Action"], fields["InstanceId"]) == ("GetAuthorizationToken", "cri-team")
        user, password = self._new_login("cr_temp_user")
        return _json(200, {"IsSuccess": True, "TempUsername": user, "AuthorizationToken": password})


def _json(status, value):
    return Reply(status, json.dumps(value).encode(), {"Content-Type": "application/json"})
