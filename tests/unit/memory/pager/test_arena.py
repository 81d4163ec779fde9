"""The allocator for large tensors. It is process-wide, so each test has a process."""

from support import python, result_of

PRELUDE = """
    import json, os, random, resource, threading, torch, torchspill
    import psutil
    from support import inside

    def anonymous_bytes():
        memory = psutil.Process().memory_info()
        return memory.rss - memory.shared

    def manage_a_large_model(**options):
        model = torch.nn.Linear(4096, 4200)
        manager = torchspill.manage(model, "128MiB", **options)
        return manager, model(torch.ones(4096)).sum().item()
"""

USE = """
    earlier = torch.ones(1 << 20)
    manage_a_large_model(tune_allocator=False)
    assert not inside.is_arena_installed()
    manager, _ = manage_a_large_model()
    assert inside.is_arena_installed()
    del earlier

    def churn(seed):
        chance, live = random.Random(seed), []
        for number in range(400):
            live.append((torch.full((chance.randrange(1, 1 << 19),), number), number))
            if len(live) > 12:
                tensor, value = live.pop(chance.randrange(12))
                assert tensor.data_ptr() % 64 == 0 and tensor.min() == tensor.max() == value
            if number % 50 == 0:
                inside.trim_heap(manager)
        finished.append(seed)

    finished = []
    torch.set_num_threads(1)
    threads = [threading.Thread(target=churn, args=(seed,)) for seed in range(3)]
    [thread.start() for thread in threads]
    for _ in range(5):
        assert os.waitpid(os.fork() or os._exit(torch.ones(1 << 20).sum().item() != 1 << 20), 0)[1] == 0
    [thread.join() for thread in threads]

    def faults_of(work):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        work()
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults = [faults_of(lambda: torch.ones(16 << 20)) for _ in range(3)]
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.ones(1 << 20)
    assert max(event.cpu_memory_usage for event in profile.events()) == 4 << 20
    before = anonymous_bytes()
    held = [torch.ones(16 << 20) for _ in range(18)]
    del held
    kept = [anonymous_bytes() - before]
    manager.close(discard=True)
    before = anonymous_bytes()
    torch.ones(50 << 20)
    kept.append(anonymous_bytes() - before)
    print(json.dumps([len(finished), faults, [nbytes >> 20 for nbytes in kept]]))
"""


def test_it_reuses_memory_and_gives_it_back():
    finished, (first, _, last), (kept_mib, kept_after_close) = result_of(python(PRELUDE + USE))
    assert finished == 3 and last < first / 4 and kept_mib <= 512 + 64 and kept_after_close < 8


def test_without_a_compiler_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHSPILL_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    program = "\n    manage_a_large_model()\n    print(json.dumps(not inside.is_arena_installed()))"
    assert result_of(python(PRELUDE + program)) is True
