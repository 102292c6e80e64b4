"""shoal's server behind Ray Serve, which adds replicas, restarts them and balances their load.

    pip install 'ray[serve]'
    serve run examples.ray_serve:build model=hf://sentence-transformers/all-MiniLM-L6-v2 replicas=2

Every endpoint of `shoal serve` is then at http://127.0.0.1:8000. Each replica loads the model for
itself, so a path must lead to it on every node. To answer other machines, set SHOAL_API_KEY there.
Ray's replicas also listen for each other on every interface, so keep the nodes behind a firewall.
"""

from ray import serve

import shoal.serve


def build(arguments: dict[str, str]) -> serve.Application:
    model, threads = arguments["model"], int(arguments.get("threads", 1))

    # Ray's default lets 5 requests into a replica at a time, which leaves little to batch.
    @serve.deployment(
        num_replicas=int(arguments.get("replicas", 1)),
        ray_actor_options={"num_cpus": threads},
        max_ongoing_requests=256,
    )
    # Given a function, each replica makes its own application, and is ready once that is warm.
    @serve.ingress(lambda: shoal.serve.application(model, threads=threads))
    class Shoal:
        pass

    return Shoal.bind()
