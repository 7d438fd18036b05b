import asyncio
import json
from urllib.parse import quote

from tests.support.processes import get
from tests.support.servers import free_port, program, running
from tests.support.waiting import eventually


async def test_prometheus_scrapes_both_daemons(network, tmp_path):
    command, node, prometheus = program("prometheus"), f"127.0.0.1:{free_port()}", f"127.0.0.1:{free_port()}"
    await network.begin(rounds={"min_nodes": 2})
    puppet = await network.puppet()
    network.node(metrics=node)
    await puppet.contribute()  # the second round then waits for it
    job = {"job_name": "run", "scrape_interval": "1s", "static_configs": [{"targets": [network.address, node]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [job]}))

    async def holds(query):
        answer = await asyncio.to_thread(get, f"http://{prometheus}/api/v1/query?query={quote(query)}")
        return answer and json.loads(answer)["data"]["result"]

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=series", f"--web.listen-address={prometheus}"]
    with running([command, *options], tmp_path, lambda: True):
        for query in [
            "sum(up) == 2",
            "sparseloco_round == 1",
            "sparseloco_node_round == 1",
            'sparseloco_phase{phase="training"} == 1',
            'sparseloco_verdicts_total{outcome="gathered"} == 2',
            'sparseloco_node_verdicts_total{outcome="gathered"} == 1',
            "sparseloco_node_tokens_total == 2 * 8 * 16",
            "sparseloco_held_out_loss > 0 < 6",
            "sparseloco_node_training_loss > 0 < 6",
            "sparseloco_gathered_bytes_total > 0",
            "sparseloco_node_sent_bytes_total > 0",
            'sparseloco_node_seconds_total{stage="train"} > 0',
            "sparseloco_round_duration_seconds_count == 1",
        ]:
            await eventually(lambda query=query: holds(query))
