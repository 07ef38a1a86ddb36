"""Print the tables of docs/libraries.md. Run: python -m tests.benchmarks.libraries [--timm | --census]"""

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

import psutil
import timm

from .measuring import PYTEST, Row

TIMM_MODULES = ["vision_transformer", "vision_transformer_hybrid", "deit", "vitamin"]  # all on VisionTransformer
MODELS = {
    "timm": (
        ".models.vision_transformer:VisionTransformer .models.deit:VisionTransformerDistilled "
        ":deit3_small_patch16_224 :beit_base_patch16_224 :eva02_tiny_patch14_224 :vit_small_patch14_reg4_dinov2 "
        ":vit_base_patch16_clip_quickgelu_224 :vit_base_patch16_siglip_224 "
        ":swin_tiny_patch4_window7_224 :cait_xxs24_224 :pit_ti_224 :pvt_v2_b0"
    ),
    "torchvision": ".models.vision_transformer:VisionTransformer :vit_b_16 :swin_t",
    "transformers": (
        ":ViTForImageClassification :ViTModel :DeiTForImageClassificationWithTeacher :Dinov2ForImageClassification "
        ":Dinov2WithRegistersModel :DINOv3ViTModel :CLIPVisionModel :SiglipVisionModel :IJepaForImageClassification "
        ":SwinModel :SamVisionModel :VitDetModel :ViTMAEForPreTraining :VideoMAEModel :DPTForDepthEstimation"
    ),
    "vit_pytorch": ".vit .simple_vit .simple_vit_with_register_tokens .simple_flash_attn_vit .vit_with_patch_dropout",
}
CENSUS = {
    "timm": (
        ":vit_tiny_r_s16_p8_224 :vit_base_patch16_xp_224 :vit_relpos_small_patch16_224 :naflexvit_base_patch16_gap "
        ":vit_small_patch16_dinov3 :vit_pe_core_tiny_patch16_384 :vit_small_patch16_rope_mixed_224 :cait_xxs24_224 "
        ":convit_tiny :pit_ti_224 :xcit_nano_12_p16_224 :swin_tiny_patch4_window7_224 :tnt_s_patch16_224"
    ),
    "transformers": (
        ":Aimv2VisionModel :BlipVisionModel :Data2VecVisionModel :JanusVisionModel :Llama4VisionModel "
        ":Owlv2VisionModel :PixtralVisionModel :Qwen2_5_VisionTransformerPretrainedModel :Qwen3VLVisionModel "
        ":Gemma4VisionModel :SamVisionModel :Siglip2VisionModel :ViTMAEModel :ViTMAEForPreTraining :ViTMSNModel "
        ":VitDetModel :VitPoseBackbone :YolosModel :DPTForDepthEstimation :VideoMAEModel :VJEPA2Model :ASTModel "
        ":CLIPModel"
    ),
    "vit_pytorch": (
        ".vit_1d .deepvit .cct:CCT .t2t .vit_for_small_dataset .simple_vit_with_value_residual .normalized_vit"
    ),
}


def check(impls: Sequence[str], *options: str) -> tuple[list[dict], float, list[float]]:
    """The results, the seconds taken, and the main process's resident GB at each line of progress."""
    with tempfile.TemporaryDirectory() as scratch:
        report, start = Path(scratch) / "report.json", time.perf_counter()
        command = [*PYTEST, "conformance", f"--vit-json={report}", *options, *(f"--impl={impl}" for impl in impls)]
        with psutil.Popen(command, cwd=scratch, stdout=subprocess.PIPE, text=True) as run:
            resident = [run.memory_info().rss / 1e9 for line in run.stdout if f"/{len(impls)}] " in line]
        return json.loads(report.read_text())["results"], time.perf_counter() - start, resident


def timm_names() -> list[str]:
    return [f"timm:{name}" for name in timm.list_models(module=TIMM_MODULES)]


def sweep() -> Iterator[Row]:
    names = timm_names()
    (_, alone, resident), (results, shared, _) = check(names), check(names, "-n", "2")
    yield Row(f"{len(names)} timm models on `-n 2`; on one process", shared, alone, "s", 1 / 1.6)
    first, last = statistics.median(resident[:20]), statistics.median(resident[-20:])
    yield Row("resident memory after each of the last 20; after each of the first 20", last, first, "GB", 1.25)
    print_timm(results)


def print_timm(results: list[dict]) -> None:
    groups = defaultdict(list)
    for result in results:
        status = {"fail": "failed"}.get(result["verdict"], result["verdict"])
        why = next((check["message"] for check in result["checks"] if check["status"] == status), "")
        groups[result["verdict"], re.sub(r"^Not recognised: `.*?`: \d*", "", why).strip()].append(result["impl"])
    print("\n| verdict | models | for example | reason |\n| --- | --- | --- | --- |")
    for (verdict, why), names in sorted(groups.items()):
        print(f"| {verdict} | {len(names)} | `{names[0]}` | {why} |")
    print(f"\nWorst error of those that pass: {max(r['max_error'] for r in results if r['verdict'] == 'pass'):.1e}")


def print_libraries(models: dict[str, str]) -> None:
    impls = [library + rest for library, names in models.items() for rest in names.split()]
    print(", ".join(f"{name} {version(name)}" for name in ("torch", *MODELS)))
    print("\n| `--impl` | verdict | worst error | failed or warned; not read |\n| --- | --- | --- | --- |")
    for result in check(impls, "-n", "2")[0]:
        broken = ", ".join(f"`{one['id']}`" for one in result["checks"] if one["status"] in ("failed", "warned"))
        if result["verdict"] == "unverified":
            broken = ", ".join(sorted({f"`{one['name']}`" for one in result["parts"] if one["status"] == "opaque"}))
        error = "" if result["max_error"] is None else f"{result['max_error']:.0e}"
        print(f"| `{result['impl']}` | {result['verdict']} | {error} | {broken} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timm", action="store_true", help="every timm architecture built on VisionTransformer")
    parser.add_argument("--census", action="store_true", help="models of many designs")
    if (asked := parser.parse_args()).timm:
        print_timm(check(timm_names(), "-n", "2")[0])
    else:
        print_libraries(CENSUS if asked.census else MODELS)
