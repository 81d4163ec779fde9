"""Collectives write to their operands without saying so, and go on after they return."""

from support import python, result_of

PROGRAM = """
    import json, time, torch, torchspill
    import torch.distributed as dist
    from support import evict_all, paged

    rank = int(sys.argv[1])
    dist.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
    manager = torchspill.Manager("128KiB")
    tensors = [paged(manager, torch.full((10_000,), float(rank + index))) for index in range(8)]
    side_channel = dist.new_group()

    # Rank 1 joins only after rank 0 has tried to evict the operand.
    if rank == 1:
        dist.barrier(side_channel)
    work = dist.all_reduce(tensors[0], async_op=True)
    evict_all(manager)
    pinned_meanwhile = manager.stats().pinned_bytes
    if rank == 0:
        dist.barrier(side_channel)
    work.wait()

    # Together they are more than the budget.
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors[1:6]]:
        work.wait()
    dist.broadcast(tensors[6], src=1)
    (dist.send if rank else dist.recv)(tensors[7], 1 - rank)
    evict_all(manager)
    values = [tensor.unique().tolist() for tensor in tensors]
    print(json.dumps([values, pinned_meanwhile, manager.stats().pinned_bytes, manager.stats().bytes_read]))
    dist.destroy_process_group()
"""


def test_results_survive_eviction(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    processes = [python(PROGRAM, rank, tmp_path / "store") for rank in range(2)]
    try:
        results = [result_of(process) for process in processes]
    finally:
        processes[1].kill()
    for values, _, pinned_at_the_end, bytes_read in results:
        assert values == [[1], [3], [5], [7], [9], [11], [7], [8]]
        assert pinned_at_the_end == 0 and bytes_read > 0
    assert results[0][1] >= 40_000
