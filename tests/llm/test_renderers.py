"""The processes that render templates, under threads, forks, signals and exit."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import qcc
from qcc import llm
from qcc.llm.text import renderers

ENDLESS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.fixture
def render(folder):
    tokenizer = llm.load_tokenizer(folder)
    renderers._end_idle()

    def render(content, template="{{ messages[0].content }}"):
        return replace(tokenizer, template=template).chat_text([{"role": "a", "content": content}])

    return render


def test_one_process_serves_until_it_ends(render):
    assert render("a") == "a"
    (first,) = renderers._running
    with pytest.raises(qcc.Error, match="too large"):
        render("b", "{{ 'a' * 10 ** 10 }}")
    assert render("c" * 10**6) == "c" * 10**6 and renderers._running == {first}
    first.process.kill()
    first.process.wait()
    assert render("d") == "d"


def test_threads_get_their_own_answers(render):
    texts = [str(number) * 999 for number in range(60)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(render, texts)) == texts


def test_an_interrupted_call_leaves_no_answer_behind(render):
    assert render("a") == "a"
    (first,) = renderers._running
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            render("b", ENDLESS)
    finally:
        signal.signal(signal.SIGALRM, before)
    assert first.process.returncode is not None and render("c") == "c"


def test_a_fork_has_its_own_and_none_outlives_its_parent(folder):
    code = """
import os, sys
from qcc import llm
from qcc.llm.text import renderers
tokenizer = llm.load_tokenizer(sys.argv[1])
tokenizer.chat_text([{"role": "a", "content": "b"}])
child = os.fork()
for number in range(50):
    content = f"({child} {number})"
    assert content in tokenizer.chat_text([{"role": "a", "content": content}])
assert not child or os.waitpid(child, 0)[1] == 0
print(*(renderer.process.pid for renderer in renderers._running))
"""
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", code, folder]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    processes = set(done.stdout.split())
    assert len(processes) == 2 and "ResourceWarning" not in done.stderr
    for process in processes:
        assert not os.path.exists(f"/proc/{process}")
