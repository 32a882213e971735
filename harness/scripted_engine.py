"""A stand-in for the router and the engines that answers from a script, for tests of loop logic and faults."""

import asyncio
import base64
import io
import json
import threading
from dataclasses import dataclass, field

import numpy as np
import PIL.Image
from aiohttp import web

from slimecp.engine.load import Load


@dataclass
class Reply:
    text: str = ""
    finish: str = "stop"
    status: int = 200
    hang: bool = False  # until the next abort, which then returns `text` as the partial output
    delay: float = 0.0
    expert: int = 1  # this one and the next are chosen in each of four layers
    meta_info: dict = field(default_factory=dict)  # further entries


class ScriptedEngine:
    """Has the rollout side of `EngineFleet`. `script(prompt_text, request)` gives each `Reply`."""

    router_ip = "127.0.0.1"
    engine_count = 1
    window = weight_version = key = None
    is_serving = True

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.script = lambda prompt, request: Reply("ok")
        self.check_alive = lambda: None
        self.requests, self.headers, self.aborted_ids = [], [], []
        self.aborts = self.running = self.most_running = 0
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._start())

    @property
    def url(self):
        return f"http://{self.router_ip}:{self.router_port}"

    def key_for(self, url):
        return self.key if url.startswith(self.url) else None

    def loads(self):
        return {"engine": Load(self.running, queued=0, cache_use=min(self.running / 100, 1), decoded=0)}

    def abort_all(self):
        self.aborts += 1
        self._call(self._abort())

    def close(self):
        self._call(self._abort())
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(30)

    async def _start(self):
        self._aborted = asyncio.Event()
        app = web.Application()
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/abort_request", self._abort_one)
        app.router.add_route("*", "/raw", self._raw)
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, self.router_ip, 0, backlog=4096).start()
        self.router_port = self._runner.addresses[0][1]

    async def _abort(self):
        aborted, self._aborted = self._aborted, asyncio.Event()
        aborted.set()
        await asyncio.sleep(0.01)

    async def _scripted(self, http_request):
        request = await http_request.json() if http_request.can_read_body else {}
        self.requests.append(request)
        self.headers.append(http_request.headers)
        reply = self.script(self.tokenizer.decode(request.get("input_ids", [])), request)
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        try:
            await (self._aborted.wait() if reply.hang else asyncio.sleep(reply.delay))
        finally:
            self.running -= 1
        return request, reply

    async def _raw(self, http_request):
        _, reply = await self._scripted(http_request)
        return web.Response(text=reply.text, status=reply.status)

    async def _generate(self, http_request):
        request, reply = await self._scripted(http_request)
        if reply.status != 200:
            return web.Response(text=reply.text, status=reply.status)
        wanted = self.tokenizer.encode(reply.text, add_special_tokens=False)
        tokens = wanted[: request["sampling_params"]["max_new_tokens"]]
        finish = "abort" if reply.hang else "length" if len(tokens) < len(wanted) else reply.finish
        meta_info = {"finish_reason": {"type": finish}, "weight_version": str(self.weight_version or 1)}
        meta_info |= reply.meta_info
        if tokens:  # a request aborted in the queue has none of these
            meta_info |= {"prompt_tokens": self._prompt_length(request), "completion_tokens": len(tokens)}
            meta_info |= {"cached_tokens": 1, "output_token_logprobs": [[-0.5, token, None] for token in tokens]}
        if tokens and request.get("return_routed_experts"):
            rows = self._prompt_length(request) + len(tokens) - 1 - request.get("routed_experts_start_len", 0)
            ids = np.tile(np.array([reply.expert, reply.expert + 1], np.int32), 4 * rows)
            meta_info["routed_experts"] = base64.b64encode(ids).decode()
        answer = {"text": self.tokenizer.decode(tokens), "meta_info": meta_info}
        if not request.get("stream"):
            return web.json_response(answer)
        unfinished = answer | {"meta_info": meta_info | {"finish_reason": None}}
        ending = {"text": "", "meta_info": {"finish_reason": {"type": finish}}} if reply.hang else answer
        events = "".join(f"data: {data}\n\n" for data in (json.dumps(unfinished), json.dumps(ending), "[DONE]"))
        return web.Response(text=events, content_type="text/event-stream")

    def _prompt_length(self, request):
        """As SGLang expands it, which takes one placeholder for each image."""
        ids, images = request.get("input_ids", []), request.get("image_data") or ()
        sizes = [PIL.Image.open(io.BytesIO(base64.b64decode(uri.partition(",")[2]))).size for uri in images]
        assert not images or ids.count(self.tokenizer.convert_tokens_to_ids("<|image_pad|>")) == len(images)
        return len(ids) + sum(width * height // 32**2 - 1 for width, height in sizes)

    async def _abort_one(self, http_request):
        self.aborted_ids.append((await http_request.json()).get("rid"))
        return web.Response()
