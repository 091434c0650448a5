"""Hub ids, against a Hub of this test's own on the loopback interface."""

import hashlib
import http.server
import json
import socket
import threading
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
import torch
import transformers as tf
from click.testing import CliRunner

import slicenn.torch as snn
from slicenn import SliceError, hf
from slicenn._cli import main
from tests.hf.checkpoints import OLD_PROBE, PROBE, files_in, make_base, whole_tensors
from tests.hf.models import TOKENS, outputs, train


class Hub(http.server.ThreadingHTTPServer):
    """It serves each pushed folder as one commit, and notes which files are downloaded."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.downloads = {}, []

    def push(self, name, folder, branch="main"):
        files = {path: data for path, data in files_in(folder).items() if data}
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[name, branch] = self.commits[name, commit] = commit, files
        return commit


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).strip("/").split("/")
        is_api = parts[0] == "api"
        owner, name, *rest = [*parts[2 * is_api :], "", ""]
        verb, revision, path = rest[0], rest[1] or "main", "/".join(filter(None, rest[2:]))
        name = f"{owner}/{name}"
        if (name, revision) not in self.server.commits:
            return self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        commit, files = self.server.commits[name, revision]
        digests = {file: hashlib.sha1(data).hexdigest() for file, data in files.items()}
        if is_api and verb == "tree":
            listed = [file for file in files if file.startswith(path)]
            body = [
                {"type": "file", "path": f, "size": len(files[f]), "oid": digests[f]}
                for f in listed
            ]
            return self.reply(200, json.dumps(body).encode(), {})
        if is_api:
            body = {"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]}
            return self.reply(200, json.dumps(body).encode(), {})
        if path not in files:
            return self.reply(404, b"", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            self.server.downloads.append(path)
        self.reply(200, files[path], {"X-Repo-Commit": commit, "ETag": f'"{digests[path]}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers):
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def loopback_only(resolve):
    """If a library keeps a copy of the real endpoint, the test fails before it connects."""

    def checked(host, *arguments, **options):
        if host != "127.0.0.1":
            pytest.fail(f"a request went to {host}")
        return resolve(host, *arguments, **options)

    return checked


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """huggingface_hub reads its endpoint on import, so each copy of that is replaced."""
    with Hub() as server:
        url, constants = f"http://127.0.0.1:{server.server_port}", huggingface_hub.constants
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        for module in (constants, huggingface_hub.file_download):
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(
            tf.utils.hub, "TRANSFORMERS_CACHE", str(tmp_path / "cache"), raising=False
        )
        monkeypatch.setattr(tf.utils.hub, "_hf_api", None, raising=False)
        monkeypatch.setattr(socket, "getaddrinfo", loopback_only(socket.getaddrinfo))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def pushed(hub, base, folder):
    """A model that trained from a base on the Hub, and whose folder is there too."""
    commit = hub.push("someone/base", make_base(base))
    model = tf.AutoModelForCausalLM.from_pretrained("someone/base")
    tokenizer = tf.AutoTokenizer.from_pretrained("someone/base")
    hf.add_tokens(model, tokenizer, TOKENS)
    snn.train_only(model, "new")
    train(model, PROBE)
    hf.save(model, tokenizer, folder)
    (folder / "checkpoint-2").mkdir()
    (folder / "checkpoint-2" / "optimizer.pt").write_text("large")
    hub.push("someone/tuned", folder)
    return model, commit


def test_a_hub_id_loads_on_the_base_as_it_was_in_training(hub, pushed, tmp_path):
    model, commit = pushed
    hub.push("someone/base", make_base(tmp_path / "retrained", seed=1))
    loaded, tokenizer = hf.load("someone/tuned", cache_dir=tmp_path / "elsewhere")
    assert torch.equal(outputs(loaded, PROBE), outputs(model, PROBE))
    assert "checkpoint-2/optimizer.pt" not in hub.downloads
    with pytest.raises(SliceError, match="on the base 'someone/base'"):
        hf.load("someone/tuned", revision="main")
    hf.save(loaded, tokenizer, tmp_path / "again")
    assert json.loads((tmp_path / "again/slicenn.json").read_text())["base"]["revision"] == commit


def test_what_was_downloaded_loads_without_the_network(hub, pushed):
    hf.load("someone/tuned")
    hub.commits.clear()
    loaded, _ = hf.load("someone/tuned", local_files_only=True)
    assert torch.equal(outputs(loaded, PROBE), outputs(pushed[0], PROBE))


def test_mlx_lm_loads_a_hub_id_and_keeps_the_base_s_name(pushed, tmp_path):
    import mlx.core as mx
    import mlx_lm

    from slicenn.mlx import lm

    model, tokenizer = lm.load("someone/tuned")
    logits = torch.tensor(model(mx.array([PROBE]))[0].tolist())
    torch.testing.assert_close(logits, outputs(pushed[0], PROBE))
    stock = mlx_lm.load("someone/base")
    lm.add_tokens(*stock, TOKENS)
    stock[0].freeze()
    for each in ((model, tokenizer), stock):
        lm.save(*each, tmp_path / "again")
        saved = json.loads((tmp_path / "again/slicenn.json").read_text())["base"]
        assert (saved["name"], saved["revision"]) == ("someone/base", pushed[1])


@pytest.mark.filterwarnings("ignore:.*saved whole")  # transformers 4 knows the revision
@pytest.mark.parametrize("given", [False, True])
def test_another_revision_comes_back(given, hub, base, folder, tmp_path):
    hub.push("someone/base", make_base(base))
    commit = hub.push("someone/base", make_base(tmp_path / "v2", seed=1), "v2")
    tf.AutoModelForCausalLM.from_pretrained("someone/base")
    model = tf.AutoModelForCausalLM.from_pretrained("someone/base", revision="v2")
    snn.choose(model, share=0.2)
    hf.save(model, None, folder, **{"revision": "v2"} if given else {})
    assert torch.equal(outputs(hf.load(folder)[0], OLD_PROBE), outputs(model, OLD_PROBE))
    if given:
        assert json.loads((folder / "slicenn.json").read_text())["base"]["revision"] == commit
        assert whole_tensors(folder) == set()


def test_a_checkpoint_in_another_cache_is_not_downloaded_again(hub, base, folder, tmp_path):
    hub.push("someone/base", make_base(base))
    model = tf.AutoModelForCausalLM.from_pretrained("someone/base", cache_dir=tmp_path / "other")
    snn.choose(model, share=0.2)
    hub.downloads.clear()
    with pytest.warns(UserWarning, match="cannot open the checkpoint 'someone/base'.*cache_dir="):
        hf.save(model, None, folder)
    hf.save(model, None, folder, cache_dir=tmp_path / "other")
    assert whole_tensors(folder) == set() and hub.downloads == []


def test_the_card_and_the_command_name_the_base(pushed, folder):
    assert huggingface_hub.ModelCard.load(folder / "README.md").data.base_model == "someone/base"
    result = CliRunner().invoke(main, ["inspect", "someone/tuned", "--json"])
    assert json.loads(result.stdout)["base"]["revision"] == pushed[1]


def test_unknown_and_foreign_ids_are_told_apart(pushed):
    with pytest.raises(SliceError, match=r"someone/absent: .*the Hub gave no such model"):
        hf.load("someone/absent")
    with pytest.raises(SliceError, match="holds a whole model"):
        hf.load("someone/base")
    with pytest.raises(SliceError, match="cannot load the base 'someone/absent'"):
        hf.load("someone/tuned", base="someone/absent")
