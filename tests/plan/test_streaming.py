"""What `shardwise plan` makes of block streaming, for Llama-3.1-8B on a 24 GiB GPU."""

import re

import pytest

GIB = 2**30
MODEL, PARAMETERS, TABLE, BLOCKS, WIDTH = "llama-3.1-8b", 8_030_261_248, 128_256 * 4096, 32, 4096
SIXTEEN_ROWS = "--batch-size 16 --seq-len 4096"
ON_THE_HOST = "--params cpu --precision compact --tier cpu"


@pytest.mark.parametrize("flags", ["", "--params cpu"])
def test_one_sequence_of_131072_tokens_fits_with_no_disk(plan, flags):
    report = plan(MODEL, "24GiB", "100GiB", f"--batch-size 1 --seq-len 131072 {flags}")
    best = report["recommended"]
    assert report["parameters"] == PARAMETERS
    assert (best["params"], best["precision"], best["disk_bytes"]) == ("cpu", "compact", 0)
    assert "--offload-activations" in best["command"]
    assert best["gpu_bytes"] < 0.9 * 23 * GIB
    # Weights, gradients, compact state and each block's input.
    held = 7.06 * PARAMETERS + 2 * BLOCKS * 131_072 * WIDTH - best["device_budget"]
    assert held < best["host_bytes"] < min(held + 3 * GIB, 95 * GIB)
    assert report["longest_seq_len"] == 131_072


def test_parameters_on_the_host_cost_at_most_a_tenth_over_the_floor(plan):
    report = plan(MODEL, "24GiB", "100GiB", f"{SIXTEEN_ROWS} --params cpu")
    best, rates = report["recommended"], report["assumed_rates"]
    assert (rates["flops"], rates["link"], rates["host_memory"]) == (100e12, 15e9, 40e9)
    assert (best["forward_batch_size"], best["device_budget"]) == (16, 0)

    # Four products for each weight of a block, as for attention, and three for the head's.
    of_blocks = PARAMETERS - 2 * TABLE + BLOCKS * WIDTH * 4096
    floor = 2 * (4 * of_blocks + 3 * TABLE) * (65_536 + 8 * 256) / 100e12
    assert report["floor_seconds"] == pytest.approx(floor, rel=1e-3)
    assert best["step_over_floor"] == pytest.approx(best["step_seconds"] / floor, rel=1e-3)
    assert 1.05 < best["step_over_floor"] <= 1.1
    parts = (best[f"{part}_seconds"] for part in ("compute", "transfer_wait", "update_wait"))
    assert sum(parts) == pytest.approx(best["step_seconds"])


@pytest.mark.parametrize(
    ("flags", "part", "least_seconds"),
    [
        # The whole update: 6 bytes for a weight and its gradient, and twice the state's 3.
        (f"{SIXTEEN_ROWS} --overlap none", "update_wait", 12 * PARAMETERS / 40e9),
        # A forward of 0.2 s hides little of it.
        ("--batch-size 1 --seq-len 1024", "update_wait", 12 * PARAMETERS / 40e9 - 1.2),
        # Each later call uploads the earlier gradients.
        (f"{SIXTEEN_ROWS} --forward-batch-size 2", "transfer_wait", 7 * 2 * PARAMETERS / 15e9),
        # Forward's 11 s hide only so much of the blocks' inputs.
        (f"{SIXTEEN_ROWS} --offload-activations --link-speed 1GB", "transfer_wait", 17 - 12),
    ],
)
def test_what_compute_cannot_hide_is_waited_for(plan, flags, part, least_seconds):
    best = plan(MODEL, "24GiB", "100GiB", f"{ON_THE_HOST} {flags}")["recommended"]
    assert best[f"{part}_seconds"] > least_seconds
    assert best["step_over_floor"] > 1.1


def test_a_batch_whose_hidden_states_do_not_fit_takes_several_calls(plan):
    best = plan(MODEL, "24GiB", "100GiB", f"{ON_THE_HOST} --batch-size 256 --seq-len 4096")
    # The inputs of 32 rows take 32 GiB of the host, and those of 64 rows would not fit.
    assert best["recommended"]["forward_batch_size"] == 32


def test_spare_gpu_memory_keeps_blocks_resident_and_frees_the_host(plan):
    flags = "--precision exact --batch-size 2 --seq-len 4096 --offload-activations"
    flags += " --forward-batch-size 2"
    (without,) = plan(MODEL, "16GiB", "105GiB", f"{flags} --params cpu --tier cpu")["plans"]
    best = plan(MODEL, "16GiB", "105GiB", flags)["recommended"]
    assert without["short_of"] == ["host"]
    assert (best["params"], best["tier"]) == ("cpu", "cpu")
    block = 4 * (PARAMETERS - 2 * TABLE) / BLOCKS
    resident = best["device_budget"] // block * block
    assert without["host_bytes"] - best["host_bytes"] == pytest.approx(resident, rel=1e-3)


def test_the_longest_sequence_fits_and_a_longer_one_does_not(plan, command):
    flags = f"{ON_THE_HOST} --batch-size 1"
    longest = plan(MODEL, "12GiB", "100GiB", flags)["longest_seq_len"]
    assert plan(MODEL, "12GiB", "100GiB", f"{flags} --seq-len {longest}")["recommended"]
    flags += f" --seq-len {longest + 128} --optimizer adamw"
    _, output, _ = command(MODEL, f"--gpu-memory 12GiB --host-memory 100GiB {flags}")
    assert output.startswith("no fit")
    assert f"longest   --seq-len {longest} fits" in output


def test_the_table_gives_the_step_time_and_what_it_comes_from(command):
    flags = f"--gpu-memory 24GiB --host-memory 100GiB --optimizer adamw {SIXTEEN_ROWS}"
    output = " ".join(command(MODEL, f"{flags} {ON_THE_HOST}")[1].split())
    assert re.search(r"step about \S+ s, or 1\.0\dx the floor of \S+ s", output)
    assert re.search(r"to compute \S+ TFLOP, .* transfers \(\S+ GiB up, \S+ GiB down\)", output)
    assert "100 TFLOP/s, 15 GB/s over PCIe" in output
