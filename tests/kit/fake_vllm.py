"""A stand-in for vLLM's server, on transformers. `make test-vllm` checks its replies against the real one's.

It misbehaves as the file `vllm-mode` says, once, and notes its flags in `vllm-starts` and its requests in `vllm-log`.
"""

import argparse
import base64
import contextlib
import json
import os
import socketserver
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import peft
import torch
import transformers

parser = argparse.ArgumentParser()
for flag in ("--model", "--port", "--uds", "--logprobs-mode", "--max-model-len", "--api-key"):
    parser.add_argument(flag)
parser.add_argument("--mm-processor-kwargs", type=json.loads, default={})
parser.add_argument("--enable-scale-out", action="store_true")
ARGUMENTS, _ = parser.parse_known_args()
SEES = hasattr(transformers.AutoConfig.from_pretrained(ARGUMENTS.model), "vision_config")
KIND = transformers.AutoModelForImageTextToText if SEES else transformers.AutoModelForCausalLM
MODELS, ENGINE = {ARGUMENTS.model: KIND.from_pretrained(ARGUMENTS.model)}, threading.Lock()
TOKENIZER, PAUSED = transformers.AutoTokenizer.from_pretrained(ARGUMENTS.model), threading.Event()
STREAMS = set()  # the replies under way
CONTEXT = 2048 if ARGUMENTS.max_model_len in (None, "auto") else int(ARGUMENTS.max_model_len)


def told(mode, once=True):
    try:
        return Path("vllm-mode").read_text() == mode and not (once and os.unlink("vllm-mode"))
    except FileNotFoundError:
        return False


def with_pictures(body):
    """Return a request to /inference/v1/generate as one to /v1/completions, with each placeholder expanded."""
    from headway.model_ref import locate
    from headway.models.processor import Processor
    from headway.picture import Picture

    with ENGINE:
        options = ARGUMENTS.mm_processor_kwargs
        processor = Processor(locate(ARGUMENTS.model, "model"), TOKENIZER, options, trust_remote_code=False)
        pictures = [Picture.of(base64.b64decode(part["url"].partition(",")[2])) for part in body["content_parts"]]
        waiting, prompt = list(pictures), []
        for token in body["token_ids"]:
            is_picture = waiting and token == TOKENIZER.convert_tokens_to_ids(processor.placeholder)
            prompt += processor.encode(processor.placeholder, [waiting.pop(0)])[0] if is_picture else [token]
        images = [[picture.open() for picture in pictures]]
        inputs = processor.inner(text=[processor.placeholder * len(pictures)], images=images, return_tensors="pt")
    pixels = {name: value for name, value in inputs.items() if name.startswith("pixel")}
    return body | body["sampling_params"] | {"prompt": prompt, "pixels": pixels}


@torch.no_grad()
def tokens(body):
    """Yield each new token, its log-prob, the likeliest token's, and why the reply ends with it."""
    ids, chance = list(body["prompt"]), torch.Generator().manual_seed(body.get("seed", 0))
    model = MODELS[body["model"]]  # a reply goes on if its adapter is unloaded
    temperature, cache = body.get("temperature", 1.0), None
    processors = [
        transformers.RepetitionPenaltyLogitsProcessor(float(body.get("repetition_penalty", 1))),
        transformers.TemperatureLogitsWarper(float(temperature or 1)),
        transformers.TopKLogitsWarper(body.get("top_k") or 1 << 30),
        transformers.TopPLogitsWarper(body.get("top_p", 1.0)),
    ]
    for count in range(1, body["max_tokens"] + 1):
        with ENGINE:
            if "pixels" in body:  # only the prompt's placeholders stand for pictures
                output = model(
                    torch.tensor([ids[-1:] if cache else ids]), past_key_values=cache, **{} if cache else body["pixels"]
                )
                logits, cache = output.logits[0, -1], output.past_key_values
            else:
                logits = model(torch.tensor([ids])).logits[0, -1]
        scores = logits[None].clone()
        for processor in processors:
            scores = processor(torch.tensor([ids]), scores)
        processed = scores[0].log_softmax(-1)
        ids.append(int(torch.multinomial(processed.exp(), 1, generator=chance) if temperature else processed.argmax()))
        shown = processed if ARGUMENTS.logprobs_mode == "processed_logprobs" else logits.log_softmax(-1)
        text = TOKENIZER.decode(ids[len(body["prompt"]) :])
        stops = ids[-1] in body.get("stop_token_ids", []) or any(stop in text for stop in body.get("stop", []))
        reason = "stop" if stops else "length" if count == body["max_tokens"] else None
        yield ids[-1], shown[ids[-1]].item(), shown.max().item(), reason
        if reason:
            return


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, code, content=""):
        self.send_response(code)
        self.end_headers()
        self.wfile.write((content if isinstance(content, str) else json.dumps(content)).encode())

    def do_GET(self):
        if ARGUMENTS.api_key and self.headers["authorization"] != f"Bearer {ARGUMENTS.api_key}":
            return self.answer(401)
        if told("down", once=False):
            return self.answer(503)
        return self.answer(200, {"data": [{"id": name, "max_model_len": CONTEXT} for name in MODELS]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        with open("vllm-log", "a") as log:
            print(ARGUMENTS.port or ARGUMENTS.uds, self.path, file=log)
        if told("down", once=False):
            return self.answer(503)
        if self.path.startswith(("/pause", "/resume")):
            PAUSED.clear() if self.path == "/resume" else PAUSED.set()
        if self.path == ("/v1/completions" if PAUSED.is_set() else "/collective_rpc"):
            return self.answer(503)
        if self.path == "/v1/completions":
            if len(body.get("stop", [])) > int(os.environ.get("VLLM_MAX_STOP_STRINGS", 4)):
                return self.answer(400, "stop: List should have at most 4 items")
            return self.complete(body) if body["model"] in MODELS else self.answer(404)
        if self.path == "/detokenize":
            return self.answer(
                200, {"prompt": transformers.AutoTokenizer.from_pretrained(ARGUMENTS.model).decode(body["tokens"])}
            )
        if self.path == "/inference/v1/generate":
            return self.complete(with_pictures(body)) if ARGUMENTS.enable_scale_out else self.answer(403)
        if self.path == "/v1/unload_lora_adapter":
            return self.answer(200 if MODELS.pop(body["lora_name"], None) else 404)
        if self.path == "/v1/load_lora_adapter":
            if told("dies while loading"):
                os._exit(1)
            with ENGINE:
                base = KIND.from_pretrained(ARGUMENTS.model)
                ignored = told("ignores weights", once=False)
                MODELS[body["lora_name"]] = base if ignored else peft.PeftModel.from_pretrained(base, body["lora_path"])
            time.sleep(999 * told("loses an acknowledgement"))
        if self.path == "/collective_rpc":
            MODELS[ARGUMENTS.model] = KIND.from_pretrained(body["kwargs"]["weights_path"])
        return self.answer(200)

    @torch.no_grad()
    def complete(self, body):
        if not body.get("stream"):
            prompt, (_, _, top, _) = body["prompt"], next(tokens(body))
            every = MODELS[body["model"]](torch.tensor([prompt])).logits[0].log_softmax(-1)
            given = [None, *({str(token): {"logprob": every[n, token].item()}} for n, token in enumerate(prompt[1:]))]
            return self.answer(
                200, {"choices": [{"prompt_logprobs": given, "logprobs": {"top_logprobs": [{"x": top}]}}]}
            )
        self.answer(200)
        ids, logprobs = [], []
        if STREAMS:
            Path("vllm-overlapped").touch()
        STREAMS.add(self)
        for token, logprob, _, reason in tokens(body):
            if told("deadlocks"):  # and goes on answering everything else
                ENGINE.acquire()
            reason = "abort" if told("aborts") else reason
            if reason:
                STREAMS.discard(self)
            ids.append(token)
            logprobs.append(logprob)
            if reason or len(ids) == body.get("stream_interval", 1):
                choice = {"token_ids": ids, "logprobs": {"token_logprobs": logprobs}, "finish_reason": reason}
                event = {"choices": [choice]}
                if "pixels" in body:
                    choice["logprobs"] = {"content": [{"logprob": value} for value in logprobs]}
                    event["prompt_token_ids"] = body["prompt"]
                try:
                    self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
                except ConnectionError:  # which is how a request is aborted
                    return STREAMS.discard(self)
                ids, logprobs = [], []
            if reason:
                break
        with contextlib.suppress(ConnectionError):
            return self.wfile.write(b"data: [DONE]\n\n")


with open("vllm-starts", "a") as starts:
    print(json.dumps({"flags": sys.argv[1:], "gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}), file=starts)
socketserver.TCPServer.request_queue_size = 256
if ARGUMENTS.uds:
    socketserver.ThreadingUnixStreamServer(ARGUMENTS.uds, Handler).serve_forever()
else:
    ThreadingHTTPServer(("127.0.0.1", int(ARGUMENTS.port)), Handler).serve_forever()
