# The value that each config key gets, if it is a positive number by default.
sizes:
  512: [vocab_size, vocab_size_per_layer_input, text_vocab_size, unpadded_vocab_size, decoder_vocab_size]
  256: [intermediate_size, ffn_dim, ffn_hidden_size, decoder_ffn_dim, encoder_ffn_dim, n_inner, dff, d_ff, d_inner, mlp_dim,
        dense_intermediate_size, intermediate_size_mlp, mamba_d_ssm, mlp_intermediate_size, prefix_dense_intermediate_size]
  128: [hidden_size, d_model, n_embd, embed_dim, emb_dim, word_embed_proj_dim, out_hidden_size, projection_dim,
        moe_intermediate_size, shared_intermediate_size, shared_expert_intermediate_size, expert_ffn_hidden_size,
        moe_shared_expert_intermediate_size, expert_intermediate_size, lru_width, embedding_size, output_dim,
        projector_hidden_size, text_hidden_size, attention_hidden_size, embedding_dim, output_proj_dims, q_lora_rank,
        shared_experts_intermediate_size, share_expert_dim, moe_hidden_size, hidden_dim, encoder_hidden_size,
        audio_hidden_size, codebook_dim, codebook_size, num_embeddings, decoder_hidden_size, decoder_intermediate_size,
        upsample_groups, mlp_only_intermediate_size, ple_embed_dim, hidden_size_global, adapter_in_dim, adapter_input_size, adapter_output_size,
        adapter_out_dim, first_dense_intermediate_size, encoder_hash_byte_group_vocab]
  64: [kv_lora_rank, mamba_d_head, mamba_head_dim, hidden_size_per_layer_input, o_lora_rank, global_head_dim]
  32: [head_dim, kv_channels, v_head_dim, qk_head_dim, linear_key_head_dim, linear_value_head_dim, linear_head_dim,
       index_head_dim, d_kv, swa_head_dim, d_head, dim_head, base_channels, swa_v_head_dim]
  16: [qk_nope_head_dim, qk_rope_head_dim, rotary_dim, mamba_d_state, state_size, ssm_state_size, mamba_chunk_size,
       chunk_size, index_topk, attention_chunk_size]
  8: [sliding_window, num_experts, n_routed_experts, num_local_experts, moe_num_experts, mamba_dt_rank, time_step_rank]
  4: [num_hidden_layers, num_layers, n_layer, n_layers, depth, decoder_layers, encoder_layers, num_attention_heads,
      num_heads, n_head, n_heads, attention_heads, decoder_attention_heads, encoder_attention_heads, mamba_n_heads,
      mamba_num_heads, linear_num_value_heads, linear_num_heads, index_n_heads, swa_num_attention_heads,
      num_sliding_attention_heads, num_filters, index_num_heads]
  2: [num_key_value_heads, linear_num_key_heads, num_experts_per_tok, moe_k, moe_topk, top_k_experts,
      num_experts_per_token, num_kv_shared_layers, swa_num_key_value_heads, o_groups,
      zero_expert_num, decoder_num_layers]
  1: [is_decoder, n_group, topk_group, n_groups, mamba_n_groups, first_k_dense_replace, num_dense_layers,
      n_shared_experts, num_res_blocks]

# These get their size even if they are null by default.
needed: [head_dim, num_key_value_heads, n_routed_experts, n_shared_experts, num_experts_per_tok, n_group, topk_group]

latent attention: {num_key_value_heads: 4, head_dim: 16}

# Further changes, by the type of a config or of one inside it.
types:
  apertus1p5: {image_token_offset: 256, audio_token_offset: 384}
  bailing_hybrid: {num_expert_group: 1}
  deepseek_v3: &noaux {topk_method: noaux_tc, scoring_func: sigmoid, moe_layer_freq: 1}  # the engines read these
  deepseek_v32: *noaux
  glm_moe_dsa: *noaux
  glm4_moe: {head_dim: 32}
  glm4_moe_lite: {<<: *noaux, first_k_dense_replace: 1}
  sarvam_mla: *noaux
  afmoe: {score_func: sigmoid, route_norm: true, n_group: 1, topk_group: 1}
  minimax_m2: {rotary_dim: 32, scoring_func: sigmoid, use_routing_bias: true}
  qwen3_vl_moe_text: {norm_topk_prob: true}
  deepseek_v2: {moe_layer_freq: 1, scoring_func: softmax}
  qwen3_next: &alternating {full_attention_interval: 2}
  qwen3_5_text: *alternating
  qwen3_5_moe_text: {<<: *alternating, norm_topk_prob: true}
  qwen3_5: &no_deepstack {vision_config: {deepstack_visual_indexes: []}}
  qwen3_5_moe: *no_deepstack
  gemma2: {hidden_act: gelu_pytorch_tanh}
  hy_v3: {first_k_dense_replace: 1, route_norm: true, expert_hidden_dim: 128}
  olmoe: {num_key_value_heads: 4}
  longcat_flash: {mla_scale_q_lora: true, mla_scale_kv_lora: true}
  step3p5_vision: {output_dim: 128}
  diffusion_gemma_text: &routed {num_experts: 8, top_k_experts: 2, moe_intermediate_size: 128}
  mistral4: {head_dim: 32}
  chameleon: {vocabulary_map: {<image>: 500}}
  cohere_compass_text:
    rope_parameters: {full_attention: {rope_type: default, rope_theta: 10000.0, mrope_section: [6, 6, 4]}}
  dbrx: {attn_config: {rope_theta: 10000.0, clip_qkv: 8.0}}
  deepseek_ocr2_text: {mlp_layer_types: [dense, sparse, sparse, sparse]}
  dory: {n_input_layers: 2, n_recurrent_layers: 2, n_output_layers: 0}
  dots1: {first_k_dense_replace: 1}
  emu3: {vocabulary_map: {<image>: 500, <|extra_200|>: 501}}
  ernie4_5_vl_moe_text: {moe_intermediate_size: [128, 128], rope_parameters: {mrope_section: [6, 6, 4]}}
  florence_vision: {embed_dim: [32, 32, 32, 32]}
  fun_asr_nano: {adaptor_config: {intermediate_size: 32}}
  gemma4_text: &gemma4
    num_kv_shared_layers: 2
    global_head_dim: 64
  gemma4_unified_text: *gemma4
  gemma4:
    text_config: {<<: *routed, enable_moe_block: true}
    vision_config: {hidden_size: 128, intermediate_size: 256, num_hidden_layers: 2, position_embedding_size: 64}
  gemma3n_vision: {architecture: test_efficientnet}
  fast_vlm: {vision_config: {architecture: fastvit_t8}}
  glm4v_text: &sections {rope_parameters: {mrope_section: [4, 6, 6]}}
  glm4v_moe_text: {head_dim: 32, use_qk_norm: false, rope_parameters: {mrope_section: [2, 3, 3]}}
  glm_ocr_text: *sections
  granite4_vision: {deepstack_layer_map: [[-1, 0]], spatial_target_layers: [1], downsample_rate: 1/1}
  granitemoehybrid: {layer_types: [linear_attention, full_attention, linear_attention, full_attention]}
  hunyuan_vl_text: {rope_parameters: {mrope_section: [4, 4, 4, 4]}}
  hy_v4_vl_text: {rope_parameters: {mrope_section: [4, 2, 2]}}
  jamba: {attn_layer_period: 2, attn_layer_offset: 1}
  bamba: {attn_layer_indices: [1, 3]}
  kolibri1_1: {index_layers: [1], kv_source_layers: [0, 1, 2, 1], index_pool_size: 64, index_compression: 4,
               index_num_heads: 2}
  lfm2: &lfm2 {conv_dim: 128, layer_types: [conv, full_attention, conv, full_attention]}
  lfm2_moe: *lfm2
  mamba2: {head_dim: 64}
  molmo2_adapter: &adapter {vision_feature_layer: [2, 1]}
  molmo3_adapter: *adapter
  muse_spark_audio: {hidden_sizes: [32, 32, 32, 32]}
  paddleocr_vl_text: *sections
  qwen2_5_omni_text: *sections
  qwen2_5_omni_bigvgan: {upsample_initial_channel: 64}
  qwen2_5_vl_text: *sections
  qwen2_vl_text: *sections
  qwen3_omni_moe: {enable_audio_output: false}
  qwen4_exp_text:
    {indexer_n_heads: 4, indexer_kv_heads: 1, indexer_head_dim: 32, indexer_budget: 16, indexer_compress_ratio: 4,
     hc_lowrank: 32}
  reformer: {axial_pos_embds_dim: [64, 64]}
  step3p5: {sliding_window: 8}
  xmod: {default_language: en_XX}
  zamba: &zamba {attention_hidden_size: 256, attention_head_dim: 64}
  zamba2: {<<: *zamba, mamba_headdim: 32, hybrid_layer_ids: [1, 3]}
  zaya: {num_experts_per_tok: 1}
