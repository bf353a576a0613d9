"""1,000 requests from 32 clients to `doppler serve`. A tenth hang up or are malformed.

python -m tests.benchmarks.serving_soak [key=value ...]

It fails on a 5xx, an unexpected status, a leaked page, or memory that grows by 2% from the second quarter to the last.
"""

import json
import random
import statistics
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.serving import CHAT, COMPLETIONS, events, serving_apart

REQUESTS, CLIENTS, MOST_GROWTH = 1000, 32, 0.02
# On the CPU a page takes up memory when it is first written. This pool fills early, so that later growth is a leak.
SMALL_POOL = ("kv_cache.max_seq_len=256", "kv_cache.num_pages=128")
WORDS = ["rain", "owls", "bread", "Peru", "violins", "tides", "chess", "glass", "moss", "trains", "salt", "comets"]
MALFORMED = [
    (b'{"prompt": "unfinished', 400),
    ({"prompt": "a", "temperature": "hot"}, 400),
    ({"prompt": "a", "best_of": 3}, 400),
    ({"prompt": [10**9]}, 400),
    ({"prompt": "a", "max_tokens": 10**6}, 400),
    ({"prompt": "a", "response_format": {"type": "json_schema", "json_schema": {"schema": {"not": {}}}}}, 400),
    ({"prompt": "a", "model": "absent"}, 404),
    ({"prompt": "a" * 2**21}, 413),
]


def sound_request(chance):
    topic = " and ".join(chance.sample(WORDS, 3))
    body = {"max_tokens": chance.randint(2, 12), "temperature": 0.8, "stream": chance.random() < 0.5}
    chat = body | {"messages": [{"role": "user", "content": f"Tell me of {topic}."}]}
    schema = {"type": "object", "properties": {topic: {"type": "integer"}}, "required": [topic]}
    return chance.choice(
        [
            (CHAT, chat),
            (CHAT, chat | {"n": 2, "logprobs": True, "top_logprobs": 5, "stop": "."}),
            (CHAT, chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
            (COMPLETIONS, body | {"prompt": f"On {topic}:"}),
            (COMPLETIONS, body | {"prompt": f"On {topic}:", "echo": True, "logprobs": 1, "max_tokens": 1}),
        ]
    )


def visit(server, number):
    """What kind of request it was, and whether it went as it should."""
    chance = random.Random(number)
    path, body = sound_request(chance)
    if number % 20 == 0:
        body, expected = MALFORMED[number // 20 % len(MALFORMED)]
        return "malformed", server.send("POST", COMPLETIONS, body)[0] == expected
    if number % 20 == 10:
        moment = number // 20 % 3  # half-way through the body, while waiting for a whole reply, or in a stream
        with server.begin(path, body | {"max_tokens": 150, "stream": moment == 2}, unsent=9 * (moment == 0)) as line:
            received = b""
            while moment == 2 and b"data:" not in received and (more := line.recv(4096)):
                received += more
            time.sleep(chance.random() / 20)
        return "hung up", True
    status, text = server.send("POST", path, body)
    is_whole = status == 200 and (events(text)[-1] == "[DONE]" if body["stream"] else "usage" in json.loads(text))
    return "sound", is_whole


def main(overrides):
    with serving_apart([*SMALL_POOL, *overrides]) as server, ThreadPoolExecutor(CLIENTS) as pool:
        process, started = psutil.Process(server.process.pid), time.perf_counter()
        outcomes, memory = Counter(), []
        for outcome in pool.map(lambda number: visit(server, number), range(REQUESTS)):
            outcomes[outcome] += 1
            memory.append(process.memory_info().rss / 2**20)
        seconds, metrics = time.perf_counter() - started, server.wait_until_idle()
    statuses = Counter()
    for key, count in metrics.items():
        if key[0] == "requests_total" and key[1] != "/metrics":
            statuses[int(key[2])] += int(count)
    quarters = [statistics.median(memory[start : start + REQUESTS // 4]) for start in range(0, REQUESTS, REQUESTS // 4)]
    print(f"{REQUESTS} requests in {seconds:.0f} s; statuses {dict(sorted(statuses.items()))} (499 is a hang-up)")
    print(f"as they should go: {dict(outcomes)}")
    batch = metrics["decode_rows_total"] / metrics["decode_steps_total"]
    print(f"{metrics['generated_tokens_total']:.0f} tokens; mean batch {batch:.1f}")
    print(f"at the end: {metrics['pages_in_use']:.0f} pages in use; exit status {server.process.returncode}")
    print(f"median resident MiB by quarter: {', '.join(f'{quarter:.1f}' for quarter in quarters)}")
    assert all(went_well for _, went_well in outcomes)
    assert (sum(statuses.values()), max(statuses) < 500, metrics["restarts_total"]) == (REQUESTS, True, 0)
    assert quarters[3] < quarters[1] * (1 + MOST_GROWTH)
    assert server.process.returncode == 0


if __name__ == "__main__":
    main(sys.argv[1:])
