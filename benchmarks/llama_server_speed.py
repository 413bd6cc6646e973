"""llama-server on the job `grounded` of speed.py, with float16 weights, with and without n-gram drafts.

    python benchmarks/llama_server_speed.py HuggingFaceTB/SmolLM2-360M-Instruct

llama-server and llama-quantize must be on PATH, built for this CPU (`-DGGML_NATIVE=ON`). The model is not edited, since
a merged edit takes no time.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import peers
import torch
from speed import PASSAGE_CHATS, PASSAGE_REPLY_TOKENS

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import llama_oracle

DRAFT_ARGUMENTS = {
    "no drafts": [],
    "n-gram drafts": ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2, "--spec-ngram-simple-size-m", 10],
}


def time_replies(model_path: Path, prompts: list[list[int]], draft_arguments: list) -> tuple[float, int]:
    """Return the seconds that a warm server takes to answer `prompts` in turn, and the number of generated tokens."""
    port = llama_oracle.find_free_port()
    command = ["llama-server", "-m", model_path, "--host", "127.0.0.1", "--port", port, "-c", 512, "-np", 1]
    command += ["-t", torch.get_num_threads(), "-dev", "none", *draft_arguments]
    request = {"n_predict": PASSAGE_REPLY_TOKENS, "temperature": 0, "cache_prompt": False}
    with llama_oracle.run_server(command, port, model_path.with_suffix(".log")) as client:
        start = time.perf_counter()
        responses = [client.post("/completion", json=request | {"prompt": token_ids}) for token_ids in prompts]
        seconds = time.perf_counter() - start
    return seconds, sum(response.raise_for_status().json()["tokens_predicted"] for response in responses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a chat model of the Llama or Qwen families")
    hf_model, tokenizer = peers.load_hf_model(parser.parse_args().model)
    prompts = tokenizer.apply_chat_template(PASSAGE_CHATS, add_generation_prompt=True)["input_ids"]
    with tempfile.TemporaryDirectory() as directory:
        float32_path = llama_oracle.write_base(hf_model, Path(directory, "float32.gguf"), tokenizer)
        model_path = Path(directory, "float16.gguf")
        subprocess.run(["llama-quantize", float32_path, model_path, "F16"], check=True, capture_output=True)
        for name, draft_arguments in DRAFT_ARGUMENTS.items():
            seconds, token_count = time_replies(model_path, prompts, draft_arguments)
            print(f"llama-server, {name}: {seconds:.1f} s for {token_count} tokens")


if __name__ == "__main__":
    main()
