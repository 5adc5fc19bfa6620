"""The simulated clock, against cases that are worked out by hand."""

import pytest

from flwr_split.errors import ConfigError
from flwr_split.network.clock import Track, play
from flwr_split.network.profiles import PRESETS, load_network
from flwr_split.network.scripts import Act, Action, Script
from flwr_split.network.timeline import MOST_ROWS, MOST_SPANS

MB, G = 1e6, 1e9
# A megabyte takes 1 s up and 0.5 s down, and 0.1 s to arrive. A GFLOP takes 1 s, or 0.1 s.
PLAIN = {
    "uplink-mbps": 8,
    "downlink-mbps": 16,
    "rtt-ms": 200,
    "client-gflops": 1,
    "server-gflops": 10,
}
WAIT = Action(Act.WAIT)


def played(tracks, **changes):
    network = load_network(PLAIN | {key.replace("_", "-"): v for key, v in changes.items()})
    devices = {s.client: network.device(s.client) for track in tracks for s in track.scripts}
    return play(tracks, devices, network.server_flop)


def compute(gflop):
    return Action(Act.HEAD, gflop * G)


def ask(gflop=0, up=0, down=0, steps=False):
    return Action(Act.BOTH, gflop * G, up * MB, down * MB, steps)


def test_a_turn_with_two_round_trips_a_step():
    step = [compute(1), ask(5, up=2), WAIT, ask(10, down=2), WAIT, compute(2)]
    timeline = played([Track([Script(0, step * 3, 4 * MB, 4 * MB)])])
    forward, backward = 1 + (2 + 0.1) + 0.5 + 0.1, 0.1 + 1 + (1 + 0.1) + 2
    assert timeline.seconds == pytest.approx((2 + 0.1) + 3 * (forward + backward) + (4 + 0.1))
    server, client = (row["totals"] for row in timeline.as_dict()["rows"])
    assert server["compute"] == pytest.approx(3 * 1.5)
    assert client == pytest.approx(
        {"compute": 3 * 3, "send": 3 * 2 + 4, "receive": 2 + 3 * 1, "wait": 14 * 0.1 + 3 * 1.5}
    )


def test_turns_of_a_lane_add_up_and_lanes_do_not():
    scripts = [Script(client, [compute(6)], MB, MB) for client in range(3)]
    handover, speeds = (0.5 + 0.1) + (1 + 0.1), {"client_gflops": [1, 2, 3]}
    assert played([Track(scripts)], **speeds).ends == pytest.approx([6 + 3 + 2 + 3 * handover])
    apart = played([Track([script]) for script in scripts], **speeds)
    assert apart.ends == pytest.approx([6 + handover, 3 + handover, 2 + handover])


def test_lanes_share_the_server_by_their_shares():
    short, long = ([Script(client, [ask(gflop), WAIT])] for client, gflop in enumerate((10, 30)))
    # Alone they take 1 s and 3 s. The server is never idle, so the last ends after 4 s.
    assert played([Track(short), Track(long)], rtt_ms=0).ends == pytest.approx([1 / 0.5, 4])
    favoured = [Track(short, compute_share=4), Track(long)]
    assert played(favoured, rtt_ms=0).ends == pytest.approx([1 / 0.8, 4])


def test_lanes_share_the_access_point_within_their_own_rates():
    one, two = ([Script(client, [], weights_up=6 * MB)] for client in range(2))
    settings = {"rtt_ms": 0, "access_point_mbps": 12}  # 1.5 MB/s, and each link has 1 MB/s.
    assert played([Track(one)], **settings).ends == pytest.approx([6 / 1])
    assert played([Track(one), Track(two)], **settings).ends == pytest.approx([6 / 0.75] * 2)
    favoured = [Track(one, bandwidth_share=1.5), Track(two)]
    assert played(favoured, **settings).ends == pytest.approx([6 / 0.9, 12 / 1.5])


def test_requests_in_flight_go_at_the_pace_of_the_slowest_stage():
    actions = [compute(1), ask(5, up=2, down=1)] * 4 + [WAIT] * 4
    after_the_last_upload = 0.1 + 0.5 + 0.5 + 0.1
    seconds = 0.1 + 1 + 4 * 2 + after_the_last_upload + 0.1
    for shared in ({}, {"access_point_mbps": 1000}):
        assert played([Track([Script(0, actions)])], **shared).seconds == pytest.approx(seconds)


def test_sites_in_step_wait_for_the_slowest_and_one_joined_batch():
    scripts = [Script(client, [compute(2), ask(10), WAIT] * 3) for client in range(2)]
    timeline = played([Track(scripts, "step")], client_gflops=[1, 4])
    assert timeline.seconds == pytest.approx(0.1 + 3 * (2 + 0.1 + (1 + 1) + 0.1) + 0.1)


def test_clients_that_alternate_by_batch_hold_the_body_until_it_steps():
    actions = [compute(1), ask(10), WAIT, compute(2), ask(steps=True), WAIT]
    scripts = [Script(client, actions) for client in range(2)]
    # The heads run at once. Then each has the body for 1 s, and for its own backward pass.
    assert played([Track(scripts, "batch")], rtt_ms=0).seconds == pytest.approx(1 + 2 * (1 + 2))


def test_a_cell_has_shannons_rates_and_shares_its_band():
    cell = {"preset": "cell", "rtt-ms": 0, "cell": {"radius-m": 35, "fading": False}}
    network = load_network(cell)
    loss, noise = 128.1 + 37.6 * -1.45593, -174 + 7 + 73.0103  # At 35 m, over 20 MHz.
    mbps = 20 * (23 - loss - noise) / 3.0103  # A bit for each 3 dB, so far above the noise.
    tracks = [Track([Script(client, [], weights_up=MB)]) for client in range(2)]
    timeline = play(tracks, {client: network.device(client) for client in range(2)}, 1)
    assert timeline.seconds == pytest.approx(2 * 8 / mbps, rel=1e-4)


def test_fading_follows_the_seed_and_the_round():
    device = load_network("cell").device
    assert device(3, 1, 2) == load_network("cell").device(3, 1, 2)
    assert len({device(3, 1, 2), device(4, 1, 2), device(3, 2, 2), device(3, 1, 3)}) == 4


@pytest.mark.parametrize(("lanes", "turns", "steps"), [(1, 2, 2000), (300, 1, 2), (10, 30, 2)])
def test_a_timeline_stays_small_and_keeps_its_totals(lanes, turns, steps):
    actions = [compute(1), ask(5, up=2, down=1), WAIT] * steps
    tracks = [Track([Script(i * turns + j, actions) for j in range(turns)]) for i in range(lanes)]
    timeline = played(tracks).as_dict()
    assert len(timeline["rows"]) + timeline["rows_left_out"] == lanes * (turns + 1)
    assert len(timeline["rows"]) <= MOST_ROWS
    for row in timeline["rows"]:
        starts, ends, _ = zip(*row["spans"], strict=True)
        assert len(starts) <= MOST_SPANS
        assert (*starts, timeline["seconds"]) == (0, *ends)
        for doing, total in row["totals"].items():
            drawn = sum(end - start for start, end, what in row["spans"] if what == doing)
            assert drawn == pytest.approx(total)
        assert row["who"] == "server" or row["totals"]["send"] == pytest.approx(2 * steps)


def test_a_file_changes_a_preset(tmp_path):
    (tmp_path / "net.toml").write_text('preset = "4g"\nuplink-mbps = [8, 16]')
    network = load_network(tmp_path / "net.toml")
    assert [network.device(client).byte_up for client in range(3)] == [1e-6, 0.5e-6, 1e-6]
    assert network.rtt_ms == (PRESETS["4g"]["rtt-ms"],)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "is no preset.*cannot be read.*use lan, wifi, 4g, cell or a file"),
        ("uplink-mbps = fast", "is not TOML.*write key = 1"),
        ('preset = "lan"'.encode("utf-16"), "save it as UTF-8"),
        ('preset = "cell"\n[cell]\nrtt-ms = 3', r"rtt-ms under \[cell\]: move it above"),
        ("rtt-ms = 1\nclient-gflops = 1\nserver-gflops = 1", "lacks uplink-mbps: add it"),
        ("uplink-mbps = 1", "lacks rtt-ms: add it"),
        ("uplink_mbps = 1", "unknown key 'uplink_mbps' .did you mean 'uplink-mbps'"),
        ('preset = "5g"', "preset='5g': use lan"),
        ("preset = [1]", "use lan"),
        ('preset = "lan"\nuplink-mbps = 0', "uplink-mbps=0, .*greater than"),
        ('preset = "lan"\nrtt-ms = [1, -1]', "rtt-ms=-1, .*greater than or equal to 0"),
        ('preset = "lan"\nrtt-ms = []', "at least one number"),
        ('preset = "lan"\nrtt-ms = nan', "finite"),
        ('preset = "lan"\nclient-gflops = true', "should be a valid number"),
        ('preset = "lan"\nserver-gflops = "8"', "should be a valid number"),
        ('preset = "lan"\ncell = 3', r"write \[cell\]"),
        ('preset = "cell"\n[cell]\nradius = 3', "unknown key 'cell.radius'.*use radius-m"),
    ],
)
def test_a_bad_file_is_refused_in_one_line(tmp_path, text, message):
    if text:
        (tmp_path / "net.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(ConfigError, match=message) as caught:
        load_network(str(tmp_path / "net.toml"))
    assert "net.toml" in str(caught.value)
    assert "\n" not in str(caught.value)
