# What ExLlamaV3 reads of an image processor's config, even to load the language model alone.
images:
  {image_processor_type: Qwen2VLImageProcessor, image_mean: [0.5, 0.5, 0.5], image_std: [0.5, 0.5, 0.5], resample: 3,
   rescale_factor: 0.004, size: {shortest_edge: 64, longest_edge: 256}, min_pixels: 64, max_pixels: 256, patch_size: 16,
   temporal_patch_size: 2, merge_size: 2, encoder_patch_size: 16, downsample_factor: 2, min_image_tokens: 4,
   max_image_tokens: 16, min_tiles: 1, max_tiles: 2, tile_size: 64, max_soft_tokens: 16, pooling_kernel_size: 2,
   do_convert_rgb: true, do_rescale: true, do_normalize: true}

# Language models for which an architecture has other code than for its usual one.
inside: {Mistral3ForConditionalGeneration: mistral4}

# Where it needs something else than a tiny model has by default.
#   model:  settings to build the model with
#   config: keys to change in the saved config
#   images: keys to change in the above
#   flat:   the language model's keys are also at the top of the config
types:
  deepseek_v4: {model: {num_key_value_heads: 1}}
  dots1: &normed {model: {norm_topk_prob: true}}
  exaone4: {config: {sliding_window_pattern: LG}}
  gemma3: {images: {image_processor_type: Gemma3ImageProcessor}}
  gemma4:
    model: {text_config: {hidden_size_per_layer_input: 0, num_kv_shared_layers: 0}}
    config: {vision_soft_tokens_per_image: 16, text_config: {global_head_dim: 64}}
  gemma4_unified:
    model:
      text_config: {num_kv_shared_layers: 0}
      vision_config: {mm_embed_dim: 128, mm_posemb_size: 64, patch_size: 16, pooling_kernel_size: 2, output_proj_dims: 128}
    config: {text_config: {global_head_dim: 64}, vision_config: {num_soft_tokens: 16, model_patch_size: 32}}
  glm4v: &glm {images: {image_processor_type: Glm4vImageProcessor}}
  glm4v_moe: *glm
  laguna: {model: {gating: per-head}, config: {norm_topk_prob: true}}
  mistral3: {model: {tie_word_embeddings: false}, images: {image_processor_type: PixtralImageProcessor, patch_size: 14}}
  nemotron_h: {config: {layers_block_type: [mamba, moe, attention, mlp], mtp_layers_block_type: [attention, moe]}}
  qwen2_5_vl: {flat: true, config: {vision_config: {model_type: qwen2_5_vl, spatial_patch_size: 14}}}
  qwen3_moe: {<<: *normed, config: {num_experts: 8}}
  qwen3_vl: {config: {vision_config: {model_type: qwen3_vl}}}
  qwen3_vl_moe: {config: {text_config: {num_experts: 8}, vision_config: {model_type: qwen3_vl_moe}}}
  qwen4_exp: {model: {text_config: {hc_lowrank: 320}}}
  solar_open: {config: {intermediate_size: 256, first_k_dense_replace: 0}}
