"""What a machine does before it runs rclone: it fetches a role's keys."""

import json

from gpulaunch.agent.storage import buckets
from testbed.cloud.http import Server
from testbed.cloud.metadata import Metadata


def test_a_roles_keys_are_fetched_with_a_token_that_lasts_a_minute():
    keys = {"AccessKeyId": "id", "AccessKeySecret": "secret", "SecurityToken": "token"}
    service = Metadata("aliyun", {"ram/security-credentials/trainer": json.dumps(keys)})
    lifetimes = []

    def answer(request):
        if request.method == "PUT":
            lifetimes.append(request.headers.get("X-aliyun-ecs-metadata-token-ttl-seconds"))
        return service._answer(request)

    server = Server(answer)
    try:
        env = {"GPULAUNCH_METADATA_ENDPOINT": f"http://127.0.0.1:{server.port}"}
        assert buckets._ram_role_keys("trainer", env) == ["id", "secret", "token"]
    finally:
        server.close()
    assert lifetimes == ["60"]
