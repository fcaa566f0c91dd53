"""A record's own threads."""

import threading
from contextvars import ContextVar

import anyio
import pytest
import sniffio

from orchestrator.record.threads import RecordThreads

pytestmark = pytest.mark.anyio


def own_thread(call):
    return threading.current_thread()


@pytest.mark.parametrize("is_closed", [True, False])
async def test_the_threads_end_when_their_record_is_closed_or_dropped(is_closed):
    threads = RecordThreads("a test")
    used = {await threads.write(own_thread), await threads.write(own_thread), await threads.read(own_thread)}
    assert len(used) == 2
    if is_closed:
        await threads.close(lambda: None, 60)
    else:
        del threads
    for thread in used:
        await anyio.to_thread.run_sync(thread.join, 60)
        assert not thread.is_alive()


@pytest.mark.parametrize("error", [KeyError, SystemExit])
async def test_what_work_raises_reaches_its_caller_and_the_thread_goes_on(error):
    def fail(call):
        raise error

    threads = RecordThreads("a test")
    with pytest.raises(error):
        await threads.write(fail)
    assert await threads.write(lambda call: 1) == 1


async def test_work_whose_caller_left_while_it_waited_for_its_turn_never_runs():
    threads, may_end, done = RecordThreads("a test"), threading.Event(), []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(threads.write, lambda call: may_end.wait())
        await anyio.wait_all_tasks_blocked()
        async with anyio.create_task_group() as leaving:
            leaving.start_soon(threads.write, done.append)
            await anyio.wait_all_tasks_blocked()
            leaving.cancel_scope.cancel()
        may_end.set()
    await threads.write(own_thread)
    assert not done


async def test_work_sees_its_callers_context_but_no_event_loop():
    def look(call):
        with pytest.raises(sniffio.AsyncLibraryNotFoundError):
            sniffio.current_async_library()
        return tenant.get()

    threads, tenant = RecordThreads("a test"), ContextVar("tenant")
    for name in ("acme", "globex"):
        tenant.set(name)
        assert await threads.write(look) == name
