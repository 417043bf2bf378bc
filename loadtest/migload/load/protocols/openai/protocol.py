"""The entry points of the OpenAI-compatible API."""

from migload.load.address import Address
from migload.load.job import Access, FlowPlan, Job
from migload.load.poller import Poller
from migload.load.protocols.base import Client, WireProtocol
from migload.load.protocols.http1.wire import HttpSite
from migload.load.protocols.openai.transport import PromptTransport, TurnTransport
from migload.load.protocols.transport import Sink, Transport


class OpenAi(WireProtocol):
    label = "OpenAI"

    def open_client(self, url: str, access: Access, authority: str | None = None) -> Client:
        from migload.load.protocols.openai.client import OpenAiClient

        return OpenAiClient(HttpSite(Address(url=url, authority=authority), access))

    def open_transport(
        self, job: Job, flow: FlowPlan, endpoint: int, poller: Poller, sink: Sink
    ) -> Transport:
        return (TurnTransport if flow.sessions else PromptTransport)(job, flow, endpoint, poller, sink)


PROTOCOL = OpenAi()
