"""A worker's entry point. Its process's settings must come before the libraries that read them."""

from shoal.base.settings import configure_process
from shoal.cluster.endpoint import ChildService, Send


def start_worker(send: Send, host: str) -> ChildService:
    configure_process()
    from shoal.serve.workers.worker import ServingWorker

    return ServingWorker(send)
