"""A search provider and a judge that know the right reply, and can be told to misbehave."""

import asyncio
import json
import random
import zlib
from contextlib import asynccontextmanager

from aiohttp import web

from tests.search.sites import open_site

TIMEOUT_SECONDS = 2
_ANY_NONSENSE = ["", "<html>Bad gateway</html>", "{}", "[]", "null", '{"error": "overloaded"}', '{"organ']


def verdict(answer):
    """It differs within a group, however little the policy has learnt."""
    return "Paris" in answer or ("Lima" not in answer and zlib.crc32(answer.encode()) % 2 == 0)


def _completion(content, reason="stop"):
    return {"choices": [{"message": {"role": "assistant", "content": content}, "finish_reason": reason}]}


class Outside:
    def __init__(self, reply, nonsense):
        self.mode, self.spoilt = None, 0
        self._reply, self._random = reply, random.Random(0)
        self._nonsense = [*_ANY_NONSENSE, *map(json.dumps, nonsense)]

    @classmethod
    def judge(cls):
        async def reply(body):
            answer = json.loads(body["messages"][-1]["content"])["response"]
            return _completion(json.dumps({"correct": verdict(answer)}))

        unreadable = [_completion(text) for text in (None, "No.", '{"correct": "no"}', '{"correct": 0}')]
        return cls(reply, [{"choices": []}, _completion('{"correct": false}', "error"), *unreadable])

    @classmethod
    def provider(cls, index):
        async def reply(body):
            pages = await index.search(body["q"], body["num"])
            found = [{"title": page.title, "link": page.url, "snippet": page.text} for page in pages]
            return {"searchParameters": {}, "organic": found}

        return cls(reply, [{"organic": found} for found in (None, "", {}, [1], [{"link": 5}], [{"x": 1}])])

    @asynccontextmanager
    async def serving(self):
        async with open_site({"*": self._handle}) as self._site:
            yield self._site.url

    async def _handle(self, request):
        del self._site.requests[:], self._site.times[:]
        self.spoilt += bool(mode := self.mode)
        if mode == "throttling":
            return web.json_response({"error": "slow down"}, status=429, headers={"Retry-After": "1"})
        if mode == "answering nonsense":
            return web.Response(text=self._random.choice(self._nonsense), content_type="application/json")
        if mode == "slow":
            await asyncio.sleep(2 * TIMEOUT_SECONDS)
        return await self._reply(request.body)
