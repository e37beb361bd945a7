"""Runs Apache's C++ client, through its Python binding, and prints what it sees.

Usage: scenarios.py NAMESRV. The topics cpp-plain, cpp-ordered and cpp-broadcast must exist.
There is no batch, as this client forgets to mark one as such.
"""

import os
import queue
import sys

from rocketmq.client import Message, Producer, PullConsumer, PushConsumer, RecvMessage
from rocketmq.ffi import MessageModel

NAMESRV = sys.argv[1]
RECONSUME_LATER = 1
seen = queue.Queue()


def message(body, topic="cpp-plain", tag="wanted", delay_level=None):
    result = Message(topic)
    result.set_body(body)
    result.set_tags(tag)
    if delay_level:
        result.set_delay_time_level(delay_level)
    return result


def report(received):
    if received.body == b"fails once" and received.reconsume_times == 0:
        return RECONSUME_LATER
    seen.put(f"{received.body[:12]} ({len(received.body)} bytes) tag={received.tags} retries={received.reconsume_times}")


def consume(topic, callback, expression="*", **options):
    consumer = PushConsumer(topic, **options)
    consumer.set_namesrv_addr(NAMESRV)
    consumer.set_instance_name(topic)
    consumer.set_message_batch_max_size(1)
    consumer.subscribe(topic, callback, expression)
    # The binding's own wrapper cannot ask for a retry: it raises, and so returns nothing to C++.
    consumer._register_callback(lambda _, handle: callback(RecvMessage(handle)) or 0)
    consumer.start()
    return consumer


def main():
    producer = Producer("cpp-sender", timeout=20_000)
    producer.set_namesrv_addr(NAMESRV)
    producer.start()
    producer.send_sync(message("unwanted", tag="other"))
    for body in ["sync", "zipped" * 2000, "fails once"]:
        producer.send_sync(message(body))
    producer.send_sync(message("delayed", delay_level=1))
    producer.send_oneway(message("oneway"))
    for step in range(3):
        producer.send_orderly(message(f"step {step}", "cpp-ordered"), 1)

    steps = []

    def take_step(received):
        steps.append(received.body)
        seen.put(f"{received.body} as number {len(steps)}")

    consumers = [consume("cpp-plain", report, "wanted"), consume("cpp-ordered", take_step, orderly=True)]
    for _ in range(8):
        print("saw", seen.get(timeout=100))

    # A broadcast consumer starts at the end, whenever it has found that.
    heard = queue.Queue()
    consumers.append(consume("cpp-broadcast", lambda received: heard.put(received.body), message_model=MessageModel.BROADCASTING))
    for _ in range(500):
        producer.send_sync(message("broadcast", "cpp-broadcast"))
        try:
            print("saw", heard.get(timeout=0.2))
            break
        except queue.Empty:
            pass

    puller = PullConsumer("cpp-puller")
    puller.set_namesrv_addr(NAMESRV)
    puller.start()
    print("saw", [received.body for received in puller.pull("cpp-ordered")], flush=True)
    # The binding's destructors can hang.
    os._exit(0)


main()
