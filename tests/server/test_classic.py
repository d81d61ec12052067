import math
import struct
from collections import Counter

from makespan.protocol import classic
from makespan.protocol.framing import frame
from tests.server.support import Server, node, read_until_closed, task

YES = bytes.fromhex("0100000000000000 00")
NO = bytes.fromhex("0100000000000000 01")


def test_replies_byte_for_byte(server, clients):
    exchange = clients.classic(server.endpoint).exchange
    add_minus_two = "1500000000000000 00 feffffffffffffff 43505500 0000000000000040"
    one_cpu = bytes.fromhex("0d00000000000000 02 43505500 000000000000f03f")
    assert exchange(one_cpu) == NO
    assert exchange(bytes.fromhex(add_minus_two)) == YES
    assert exchange(one_cpu) == bytes.fromhex("0900000000000000 00 feffffffffffffff")
    assert exchange(bytes.fromhex("0900000000000000 01 6300000000000000")) == YES
    assert exchange(bytes.fromhex("0900000000000000 01 feffffffffffffff")) == YES
    assert exchange(one_cpu) == NO


def test_every_unknown_code_gets_one_and_the_connection_lives(server, clients):
    assert clients.classic(server.endpoint).exchange(frame(b"\x10")) == NO
    client = clients.classic(server.endpoint)
    assert {client.exchange(frame(bytes([code]) + b"\x81rest")) for code in range(3, 256)} == {NO}
    client.add(1, CPU=1)


def test_a_node_must_have_all_the_resources_and_nothing_is_used_up(server, clients):
    client = clients.classic(server.endpoint)
    client.add(1, CPU=8)
    client.add(2, CPU=1, GPU=1)
    assert [client.schedule(CPU=1, GPU=1) for _ in range(5)] == [2] * 5
    assert client.schedule(CPU=2, GPU=1) is None
    assert client.schedule(TPU=1) is None
    assert client.schedule() == 1


def test_equal_nodes_get_equal_numbers_although_each_is_refreshed(server, clients):
    client = clients.classic(server.endpoint)
    given = Counter()
    for _ in range(40):
        for number in range(4):
            client.remove(number)
            client.add(number, CPU=2)
        given[client.schedule(CPU=1)] += 1
    assert given == dict.fromkeys(range(4), 10)


def test_each_connection_has_its_own_nodes(server, clients):
    many = [clients.classic(server.endpoint) for _ in range(50)]
    for number, client in enumerate(many):
        client.add(number, CPU=1)
    assert [client.schedule(CPU=1) for client in many] == list(range(50))
    clients.assert_schedules(server.endpoint)


def test_bad_amounts_and_cut_off_requests_change_nothing(server, clients):
    client = clients.classic(server.endpoint)
    client.add(1, CPU=1)
    for amount in (math.nan, -1, math.inf):
        assert client.exchange(classic.encode(classic.AddNode(2, {"CPU": amount}))) == NO
        assert client.schedule(CPU=amount) is None
    for payload in (b"", b"\x00\x02", b"\x01\x01", b"\x02CPU", b"\x02CPU\0" + struct.pack("<f", 1)):
        assert client.exchange(frame(payload)) == NO
    assert {client.schedule(CPU=1) for _ in range(3)} == {1}


def test_requests_may_come_in_pieces_or_together(server, clients):
    client = clients.classic(server.endpoint)
    stream = classic.encode(classic.AddNode(7, {"CPU": 1})) + classic.encode(classic.Schedule({})) * 3
    for byte in stream[:12]:
        client.socket.sendall(bytes([byte]))
    client.socket.sendall(stream[12:])
    with client.socket.makefile("rb") as replies:
        assert replies.read(9 + 3 * 17) == YES + classic.chosen(7) * 3


def test_the_address_is_printed_and_written_for_clients(server):
    assert server.banner == f"makespan is listening on 127.0.0.1:{server.endpoint.port}\n"
    written = (server.folder / "EXTERNAL_SCHEDULER_CONFIG.txt").read_text()
    assert written.split() == ["127.0.0.1", str(server.endpoint.port)]


def test_the_operators_policy_chooses(tmp_path, clients):
    (tmp_path / "mine.py").write_text(
        "from makespan.model.policy import Policy\n"
        "class Largest(Policy):\n"
        "    def place(self, task, nodes):\n"
        "        if 'GPU' in task.resources:\n"
        "            raise ValueError('no GPUs, please')\n"
        "        return max(nodes, key=lambda node: node.free['CPU'])\n"
    )
    with Server(tmp_path, "--policy", "mine:Largest") as server:
        client = clients.classic(server.endpoint)
        client.add(1, CPU=2, GPU=1)
        client.add(2, CPU=9)
        client.add(3, CPU=4)
        assert [client.schedule(CPU=1) for _ in range(4)] == [2] * 4
        assert client.schedule(GPU=1) == 1
        assert "no GPUs, please" in server.log("scheduler_report")[0]["text"]


def test_with_it_off_a_silent_stranger_is_closed_but_a_silent_job_is_not(tmp_path, clients):
    config = "limits = { hello_timeout_s = 4, unreachable_after_s = 2 }"
    with Server(tmp_path, "--no-classic", config=config) as server:
        holding_the_gil = clients.job(server.endpoint)
        # Its decisions are more than its socket takes, so the service can send nothing either.
        holding_the_gil.send(node("n", 100), *(task(f"{number:020000}") for number in range(100)))
        silent = clients.raw(server.endpoint)
        client = clients.raw(server.endpoint)
        client.sendall(classic.encode(classic.AddNode(1, {})))
        assert read_until_closed(client) == NO
        assert b"no whole message came within 4 s" in read_until_closed(silent)
        assert server.cluster(clients.cluster).jobs[0].running == len(holding_the_gil.placed(100)) == 100
