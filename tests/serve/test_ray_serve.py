import runpy
import socket
from pathlib import Path

import numpy as np
import openai
import pytest
from ray_cluster import loopback_cluster
from serve.models import vector

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_serve.py"


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_replicas_behind_ray_serve_answer_as_one_server(paths):
    def stay_on_loopback():
        """A replica opens a port for other replicas on every interface, with no option."""
        from ray.serve._private import replica

        add = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, _: add(server, "127.0.0.1:0")

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with loopback_cluster(nodes=1, cpus=2) as cluster:
        import ray
        from ray import serve

        hook = {"worker_process_setup_hook": stay_on_loopback}
        ray.init(cluster.address, runtime_env=hook, log_to_driver=False, logging_level="ERROR")
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        try:
            build = runpy.run_path(str(EXAMPLE))["build"]
            serve.run(build({"model": str(paths["embedder"]), "replicas": "2"}))
            [deployment] = serve.status().applications["default"].deployments.values()
            assert list(deployment.replica_states.values()) == [2]
            url = f"http://127.0.0.1:{port}/v1"
            with openai.OpenAI(base_url=url, api_key="none", max_retries=0) as client:
                for text in ("a", "b c", "d e f", "g"):
                    [found] = client.embeddings.create(model="embedder", input=text).data
                    np.testing.assert_allclose(found.embedding, vector(text), atol=1e-5)
                with pytest.raises(openai.NotFoundError):
                    client.embeddings.create(model="other", input="a")
        finally:
            serve.shutdown()
