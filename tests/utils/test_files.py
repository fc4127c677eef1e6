import json
from concurrent.futures import ThreadPoolExecutor

from nsbench.utils import files


def test_write_json_is_atomic_among_concurrent_writers(tmp_path):
    path = tmp_path / "data.json"
    with ThreadPoolExecutor(40) as executor:
        list(executor.map(lambda i: files.write_json(path, {"values": [i] * 999}), range(40)))
    assert len(set(json.loads(path.read_text())["values"])) == 1
    assert list(tmp_path.iterdir()) == [path]
