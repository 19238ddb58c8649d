"""All the samples of one call, as its transport reads them."""

import asyncio

from headrace.server.requests.generation import Generation, Inbox
from headrace.v1 import inference_pb2 as api


class Answers:
    """A sample's `index` is its place in `generations`: by request, and then by sample."""

    def __init__(self, generations: list[Generation], inbox: Inbox) -> None:
        self.generations = generations
        self.ended = False  # the last response of each sample has been taken
        self._inbox = inbox
        self._unfinished = len(generations)

    def usage(self) -> api.Usage:
        """The sum over the samples so far, in which each prompt counts once."""
        firsts = [each for each in self.generations if each.is_first]
        return api.Usage(
            prompt_tokens=sum(each.request.prompt_tokens for each in firsts),
            cached_tokens=sum(each.cached_tokens for each in firsts),
            output_tokens=sum(each.output_tokens for each in self.generations),
            reasoning_tokens=sum(each.reasoning_tokens for each in self.generations),
        )

    async def take(self) -> api.GenerateResponse:
        """If streaming, waits for what is new of any one sample. Else it waits for all of them."""
        inbox = self._inbox
        if not inbox.stream:
            return await self._take_all()
        if not (inbox.ready or inbox.failure):
            await inbox.expect()
        if inbox.failure:
            raise inbox.failure
        response = self.generations[inbox.ready.popleft()].take()
        if response.finish_reason:
            self._unfinished -= 1
            self.ended = not self._unfinished
        return response

    async def wait_for_all(self) -> None:
        """Only for a call that does not stream."""
        inbox = self._inbox
        while len(inbox.ready) < len(self.generations) and not inbox.failure:
            await inbox.expect()
        if inbox.failure:
            raise inbox.failure

    async def _take_all(self) -> api.GenerateResponse:
        await self.wait_for_all()
        first, *others = self.generations
        response = first.take()
        for other in others:
            await asyncio.sleep(0)  # or many long answers would pause every stream
            response.other_samples.append(other.take())
        self.ended = True
        return response
