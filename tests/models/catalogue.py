"""What the test models are, and what is expected of each. The expectations follow the wording of the clauses."""

from .idioms import (
    channel_first,
    folded_heads,
    module_globals,
    nested_config,
    python_loops,
    raw_parameters,
    torch_encoder,
)

# Modules of the `idioms` package. Each has one outermost model class, which must pass.
IDIOMS = (
    "channel_first",
    "dict_config",
    "folded_heads",
    "module_globals",
    "nested_config",
    "python_loops",
    "raw_parameters",
    "torch_encoder",
)

# One function in seven spellings: 3x16x16 images, patch 4, width 24, depth 2, 3 heads, MLP 48, 5 classes.
SAME_ARCHITECTURE = {
    "channel_first": lambda: channel_first.PointwiseViT(
        input_resolution=16, kernel_size=4, in_c=3, dim=24, num_blks=2, head_num=3, mlp_ratio=2.0, output_dim=5
    ),
    "folded_heads": lambda: folded_heads.PatchClassifier(
        img_dim=16, patch_dim=4, n_channels=3, out_dim=5, emb_size=24, n_layers=2, n_heads=3, d_ff=48
    ),
    "module_globals": lambda: module_globals.Model(),
    "nested_config": lambda: nested_config.ConfiguredClassifier(
        nested_config.ModelConfig(
            nested_config.InputConfig(image_height=16, image_width=16, num_channels=3, patch_size=4),
            nested_config.EncoderConfig(
                hidden_size=24, num_hidden_layers=2, intermediate_size=48, attention=nested_config.AttentionConfig(3)
            ),
            num_labels=5,
        )
    ),
    "python_loops": lambda: python_loops.MyVisionTransformer(
        chw=(3, 16, 16), n_patches=4, hidden=24, num_encoders=2, head=3, mlp_hidden=48, out_d=5
    ),
    "raw_parameters": lambda: raw_parameters.ArrayViT(
        input_shape=(3, 16, 16), patch=4, width=24, depth=2, num_heads=3, mlp_dim=48, classes=5
    ),
    "torch_encoder": lambda: torch_encoder.ImageTransformer(
        img_size=16, patch_size=4, in_chans=3, n_classes=5, d_model=24, nhead=3, num_layers=2, dim_feedforward=48
    ),
}

# Classes of `outside`.
OUTSIDE = ("LinearAttentionViT", "PlainCNN")

# Arguments of `variants.Variant` under which it must pass. A few pin a size, because the size is the variant.
VARIANTS = {
    "plain": {},
    "fused": {"fused": True},
    # patches
    "no_patch_bias": {"patch_bias": False},
    "pixel_norm": {"patch_norm": "before"},
    "patch_norm": {"patch_norm": "after"},
    "dual_patch_norm": {"patch_norm": "both"},
    "oblong_patches": {"image_size": (8, 12), "patch_size": (2, 4)},
    "padded": {"pad": True, "interpolate": "bilinear"},
    # prefix
    "no_class_token": {"class_token": "none", "pooling": "mean"},
    "class_token_last": {"class_token": "last"},
    "distillation": {"distillation": True},
    "registers": {"registers": 3},
    "registers_and_mean": {"registers": 3, "pooling": "mean", "prefix_positions": False},
    # positions
    "patch_positions_only": {"prefix_positions": False},
    "sincos_1d": {"positions": "sincos_1d"},
    "sincos_2d": {"positions": "sincos_2d", "prefix_positions": False},
    "rotary_interleaved": {"positions": "none", "rotary": "interleaved"},
    "rotary_halves": {"positions": "none", "rotary": "halves"},
    "rotary_and_table": {"rotary": "interleaved", "registers": 2},
    "relative_bias": {"positions": "none", "relative_bias": True},
    "relative_bias_fused": {"positions": "none", "relative_bias": True, "fused": True},
    "resize_bilinear": {"interpolate": "bilinear"},
    "resize_bicubic": {"interpolate": "bicubic", "registers": 2},
    # norms
    "large_eps": {"norm_eps": 3e-3},
    "tiny_eps": {"norm_eps": 1e-12},
    "rms_norm": {"norm": "rms"},
    "no_affine": {"norm_affine": "none"},
    "no_norm_bias": {"norm_affine": "gain"},
    "offset_gain": {"norm": "rms", "norm_affine": "offset_gain"},
    "embedding_norm": {"embedding_norm": True},
    "qk_norm": {"qk_norm": True},
    "qk_rms_norm": {"qk_norm": True, "norm": "rms"},
    "attention_norm": {"attention_norm": True},
    "mlp_norm": {"mlp_norm": True},
    # attention
    "no_qkv_bias": {"qkv_bias": ""},
    "qv_bias": {"qkv_bias": "qv"},
    "k_bias": {"qkv_bias": "k"},
    "wide_heads": {"wide_heads": True},
    "no_out_projection": {"out_projection": False},
    "one_head": {"num_heads": 1},
    # MLP
    "gelu_tanh": {"activation": "gelu_tanh"},
    "quick_gelu": {"activation": "quick_gelu"},
    "relu": {"activation": "relu"},
    "silu": {"activation": "silu"},
    "swiglu_packed": {"activation": "silu", "gate": "packed"},
    "swiglu_split": {"activation": "silu", "gate": "split"},
    "geglu_packed": {"gate": "packed"},
    "geglu_split": {"gate": "split"},
    # block
    "layer_scale": {"layer_scale": True},
    "alternating_blocks": {"alternate": True},
    # readout
    "mean_pool": {"pooling": "mean"},
    "max_pool": {"class_token": "none", "pooling": "max"},
    "attention_pool": {"class_token": "none", "pooling": "attention"},
    "class_and_mean": {"pooling": "class_and_mean"},
    "norm_after_pooling": {"pooling": "mean", "final_norm": "after_pooling"},
    "mlp_head": {"classifier": "mlp"},
    "bare_projection": {"classifier": "projection"},
    "log_probs": {"returns": "log_probs"},
    "returns_tokens": {"returns": "tokens"},
    "returns_pooled": {"returns": "pooled"},
    "returns_both": {"returns": "both", "pooling": "mean"},
    # training
    "dropout": {"dropout": 0.25},
    "attention_dropout": {"attention_dropout": 0.25},
    "fused_attention_dropout": {"attention_dropout": 0.25, "fused": True},
    "stochastic_depth": {"drop_path": 0.25},
    "patch_dropout": {"patch_dropout": 0.25},
    # Recognisers that work alone can still trip over each other.
    "many_at_once": {
        "registers": 2,
        "prefix_positions": False,
        "rotary": "halves",
        "qk_norm": True,
        "qkv_bias": "qv",
        "attention_norm": True,
        "activation": "silu",
        "gate": "split",
        "mlp_norm": True,
        "layer_scale": True,
        "pooling": "class_and_mean",
    },
}

UNRECOGNISED = "unrecognised"  # in place of a clause: the step is no counterexample to any, and is no known variant
_ROTARY = ("permutation.invariant",)
# Rows and columns can be mistaken for each other only where their numbers differ.
_OBLONG = {"image_size": (12, 20), "patch_size": 4}


def _fault(name, variant, *clauses, **options):
    return name, ({**VARIANTS[variant], **options, "fault": name}, clauses)


# name -> (arguments of `Variant`, clauses of which at least one must fail, or warn if it is a "should").
# With no clauses the model is still a sound ViT, but not the one that the same arguments give without the fault.
FAULTS = dict(
    [
        # patches
        _fault("patches_by_reshape", "plain", "shape.patches"),
        _fault("patches_strided", "no_patch_bias", "shape.patches"),
        _fault("patch_stride_short", "plain", "shape.patches", "permutation.reach"),
        _fault("patch_sides_swapped", "oblong_patches", "shape.patches", "scaling.parameters"),
        _fault("feature_map_reshaped", "plain", "shape.patches", "shape.stages"),
        _fault("grid_assumed_square", "plain", "shape.output"),
        _fault("silent_crop", "plain", "shape.refusal"),
        _fault("pixel_norm_over_image", "pixel_norm", "shape.patches", "structure.norm"),
        _fault("patch_norm_over_tokens", "patch_norm", "shape.patches", "structure.norm"),
        # prefix
        _fault("class_token_per_slot", "plain", "permutation.batch"),
        _fault("class_token_redrawn", "plain", "training.eval"),
        _fault("class_token_detached", "plain", "training.parameters", "equivalence.gradients"),
        _fault("class_token_unregistered", "plain", "training.parameters"),
        _fault("class_token_overwrites_patch", "plain", "permutation.reach", "shape.patches", "shape.stages"),
        # positions
        _fault("positions_unused", "plain", "permutation.sensitive"),
        _fault("positions_one_row", "plain", "permutation.sensitive"),
        _fault("positions_by_slot", "plain", "permutation.batch"),
        _fault("positions_off_by_one", "patch_positions_only", "permutation.sensitive"),
        _fault("sincos_index_halved", "sincos_1d", "permutation.sensitive"),
        _fault("sincos_rows_twice", "sincos_2d", "permutation.sensitive"),
        _fault("resize_slices_table", "resize_bilinear", "scaling.resolution"),
        _fault("resize_in_one_dimension", "resize_bilinear", "scaling.resolution"),
        _fault("resize_grid_swapped", "resize_bilinear", "scaling.resolution"),
        _fault("resize_miscounts_prefix", "resize_bicubic", "scaling.resolution"),
        _fault("rotary_on_q_only", "rotary_interleaved", *_ROTARY),
        _fault("rotary_on_class_token", "rotary_halves", *_ROTARY),
        _fault("rotary_keys_backwards", "rotary_halves", *_ROTARY),
        _fault("rotary_pairings_differ", "rotary_interleaved", *_ROTARY),
        _fault("rotary_grid_swapped", "rotary_interleaved", *_ROTARY, **_OBLONG),
        _fault("rotary_rows_twice", "rotary_halves", "permutation.sensitive"),
        _fault("rotary_axes_swapped", "rotary_interleaved"),
        _fault("bias_after_softmax", "relative_bias", "scaling.softmax"),
        _fault("relative_bias_same_for_all_keys", "relative_bias", "permutation.sensitive"),
        # norms
        _fault("norm_missing", "plain", "structure.norm"),
        _fault("norm_over_tokens", "no_affine", "structure.norm"),
        _fault("norm_over_whole_image", "no_norm_bias", "structure.norm"),
        _fault("norm_over_batch", "plain", "permutation.batch"),
        _fault("norm_shared", "plain", "training.parameters"),
        _fault("norm_statistics_detached", "plain", "equivalence.gradients"),
        _fault("norm_cancels_large_offset", "plain", UNRECOGNISED),
        _fault("eps_ignored", "large_eps"),
        _fault("rms_without_root", "rms_norm", "structure.norm"),
        _fault("gain_offset_forgotten", "offset_gain"),
        _fault("embedding_norm_discarded", "embedding_norm", "training.parameters"),
        _fault("qk_norm_over_tokens", "qk_norm", "structure.heads", "structure.norm"),
        _fault("qk_norm_over_heads", "qk_rms_norm", "structure.heads", "structure.norm"),
        _fault("qk_norm_on_q_only", "qk_norm"),
        _fault("attention_norm_over_tokens", "attention_norm", "structure.norm", "structure.heads"),
        _fault("mlp_norm_over_tokens", "mlp_norm", "structure.norm", "structure.mlp"),
        # attention
        _fault("split_without_transpose", "plain", "structure.heads"),
        _fault("merge_without_transpose", "plain", "structure.heads"),
        _fault("heads_averaged", "no_out_projection", "structure.heads"),
        _fault("keys_as_values", "plain", "structure.heads"),
        _fault("queries_as_keys", "plain", "structure.heads"),
        _fault("heads_ignored", "plain", "scaling.parameters"),
        _fault("bias_on_wrong_projection", "qv_bias"),
        _fault("attention_over_batch", "plain", "permutation.batch"),
        _fault("scale_missing", "plain", "scaling.attention"),
        _fault("scale_by_width", "plain", "scaling.attention"),
        _fault("scale_hard_coded", "plain", "scaling.attention"),
        _fault("scale_from_width_over_heads", "wide_heads", "scaling.attention"),
        _fault("scale_without_root_in_last_block", "alternating_blocks", "scaling.attention"),
        # This breaks `scaling.attention` too; the point is that the reference does not adopt the wrong scale.
        _fault("scale_slightly_off", "plain", "equivalence.forward"),
        _fault("scale_missing_in_training", "plain", "equivalence.paths"),
        _fault("no_grad_path_scales_twice", "plain", "equivalence.paths"),
        _fault("scores_in_bfloat16", "plain", "equivalence.precision"),
        _fault("scores_across_batch", "plain", "scaling.compute"),
        _fault("softmax_over_queries", "plain", "scaling.softmax"),
        _fault("softmax_over_heads", "one_head", "scaling.softmax"),
        _fault("softmax_twice", "plain", "scaling.softmax"),
        _fault("softmax_overflows", "plain", "scaling.softmax"),
        _fault("causal_mask", "class_token_last", "permutation.reach"),
        _fault("last_key_masked", "mean_pool", "permutation.reach"),
        # MLP
        _fault("activation_missing", "plain", "structure.mlp"),
        _fault("activation_twice", "silu", "structure.mlp"),
        _fault("activation_after_mlp", "relu", "structure.mlp", "structure.residual"),
        _fault("quick_gelu_digits_swapped", "quick_gelu", UNRECOGNISED),
        _fault("tanh_gelu_squares", "gelu_tanh", UNRECOGNISED),
        _fault("gate_on_wrong_half", "swiglu_packed"),
        _fault("gate_missing", "swiglu_split", "training.parameters"),
        _fault("gate_not_activated", "geglu_packed", "structure.mlp"),
        _fault("gate_added", "geglu_split", "structure.mlp"),
        # blocks
        _fault("residual_missing", "plain", "structure.residual"),
        _fault("residual_from_normed", "plain", "structure.residual"),
        _fault("branch_halved", "plain", "structure.residual"),
        _fault("stream_added_twice", "plain", "structure.residual"),
        _fault("stream_detached", "plain", "equivalence.gradients"),
        _fault("layer_scale_on_stream", "layer_scale", "structure.residual"),
        _fault("layer_scale_on_sum", "layer_scale", "structure.residual"),
        _fault("post_norm", "plain", "structure.norm"),
        _fault("post_norm_residual_missing", "plain", "structure.residual", post_norm=True),
        _fault("depth_off_by_one", "plain", "scaling.parameters"),
        _fault("blocks_not_chained", "plain", "scaling.parameters", "training.parameters"),
        _fault("blocks_shared", "plain", "training.parameters", "scaling.parameters"),
        _fault("blocks_in_plain_list", "plain", "training.parameters"),
        _fault("blocks_recomputed", "plain", "scaling.compute"),
        _fault("token_lost_between_blocks", "plain", "shape.stages"),
        # readout
        _fault("final_norm_missing", "plain", "structure.final-norm"),
        _fault("reads_first_patch", "class_token_last", "structure.readout"),
        _fault("reads_register", "registers"),
        _fault("reads_first_image", "returns_pooled", "shape.output", "permutation.batch"),
        _fault("registers_in_mean", "registers_and_mean"),
        _fault("mean_skips_first_patch", "no_class_token", "structure.readout", "permutation.invariant"),
        _fault("sum_for_mean", "mean_pool", "structure.readout"),
        _fault("running_mean", "no_class_token", "structure.readout"),
        _fault("max_of_magnitudes", "max_pool", UNRECOGNISED),
        _fault("pool_softmax_over_heads", "attention_pool", "structure.readout", "scaling.softmax"),
        _fault("class_joined_with_patch", "class_and_mean", "structure.readout"),
        _fault("pooled_norm_over_batch", "norm_after_pooling", "permutation.batch"),
        _fault("head_activation_missing", "mlp_head"),
        _fault("second_head_reads_class_token", "distillation"),
        _fault("average_lacks_brackets", "distillation", "structure.readout"),
        _fault("one_class_too_many", "plain", "shape.output"),
        _fault("logits_squeezed", "plain", "shape.output"),
        _fault("softmax_on_logits", "plain", "structure.readout"),
        _fault("relu_on_logits", "bare_projection", "structure.readout"),
        _fault("log_softmax_over_batch", "log_probs", "permutation.batch"),
        _fault("tokens_reshaped", "returns_tokens", "structure.readout", "shape.stages", "equivalence.forward"),
        _fault("second_output_detached", "returns_both", "equivalence.gradients"),
        # training
        _fault("dropout_in_eval", "dropout", "training.eval"),
        _fault("fused_dropout_in_eval", "fused_attention_dropout", "training.eval"),
        _fault("patch_dropout_in_eval", "patch_dropout", "training.eval"),
        _fault("dropout_unscaled", "dropout", "training.dropout"),
        _fault("dropout_shared_by_batch", "dropout", "training.dropout"),
        _fault("drop_path_unscaled", "stochastic_depth", "training.dropout"),
        _fault("drop_path_shared_by_batch", "stochastic_depth", "training.dropout"),
    ]
)
