"""Times whisper-tiny's `generate` through torch.compile, beside eager PyTorch: `python -m benchmarks.speech`.

It transcribes a sentence that a Piper voice speaks. Both models are downloaded.
"""

import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import huggingface_hub
import numpy as np
import torch
import typer
from numpy.typing import NDArray

import isobit
import isobit.torch

SENTENCE = "The weather is very good today, so we will walk to the station and take the train."
_PHONEMES = "ðə wˈɛðɚɹ ɪz vˈɛɹi ɡˈʊd tədˈeɪ, sˌoʊ wiː wɪl wˈɔːk tə ðə stˈeɪʃən ænd tˈeɪk ðə tɹˈeɪn."  # noqa: RUF001
_WHISPER, _WHISPER_RATE = "openai/whisper-tiny", 16000


def piper(phonemes: str) -> tuple[str, dict[str, NDArray[Any]], int]:
    """The voice's file, its inputs but for `scales`, and its samples per second."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    path, settings = (huggingface_hub.hf_hub_download("rhasspy/piper-voices", name + end) for end in ("", ".json"))
    voice = json.loads(Path(settings).read_text(encoding="utf-8"))
    ids = [voice["phoneme_id_map"][sound][0] for sound in "_".join(f"^{phonemes}$")]
    return path, {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}, voice["audio"]["sample_rate"]


def spoken_sentence() -> NDArray[np.float64]:
    path, text, rate = piper(_PHONEMES)
    scales = np.array([0.667, 1, 0.8], np.float32)
    sound = isobit.build(path, target="cpu").run(text | {"scales": scales}, seed=1)["output"].ravel()
    # Whisper misses a word that starts at once.
    sound = np.pad(sound, rate // 2)
    return np.fft.irfft(np.fft.rfft(sound), len(sound) * _WHISPER_RATE // rate)


def transcriber(sound: NDArray[np.float64], target: str, compiled: bool) -> Callable[[], str]:
    import transformers

    processor = transformers.WhisperProcessor.from_pretrained(_WHISPER)
    model: Any = transformers.WhisperForConditionalGeneration.from_pretrained(_WHISPER)
    model.to(target)
    features = processor(sound, sampling_rate=_WHISPER_RATE, return_tensors="pt").input_features.to(target)
    if compiled:
        # `generate` calls the encoder by itself.
        for module in (model, model.get_encoder()):
            module.forward = torch.compile(module.forward, backend="isobit", fullgraph=True)
    return lambda: processor.batch_decode(model.generate(features, language="en"), skip_special_tokens=True)[0].strip()


def main(
    target: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    turns: Annotated[int, typer.Option(min=1, help="Of each. Their median is printed.")] = 11,
) -> None:
    """Print the text and the time of a transcription in float32, eagerly and compiled."""
    sound = spoken_sentence()
    runs = {name: transcriber(sound, target, name == "isobit") for name in ("eager", "isobit")}
    times: dict[str, list[float]] = {name: [] for name in runs}
    texts = {}
    for _ in range(1 + turns):
        for name, run in runs.items():
            start = time.perf_counter()
            texts[name] = run()
            times[name].append(time.perf_counter() - start)
    for name, (first, *later) in times.items():
        print(f"{name}: {1e3 * statistics.median(later):.0f} ms, the first call {first:.1f} s: {texts[name]}")


if __name__ == "__main__":
    typer.run(main)
