# What each engine's loader does with our result. tests/sweep.py and tests/sweep_exllama.py write this.
vllm:
  version: 0.36.0
  lacks: [big_bird, gpt_neo, gpt_neox_japanese, megatron-bert, mpt, rembert, roformer, rwkv, xglm]
  compressed-tensors:
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, beam, bert-generation, biogpt,
      bitnet, chameleon, codegen, cohere, cohere2, cohere2_moe, cohere2_vision, cohere_compass_text, ctrl,
      cwm, deepseek_v2, deepseek_v3, doge, dots1, electra, ernie4_5, ernie4_5_moe, exaone, exaone4, exaone4_5,
      exaone_moe, falcon_h1, flex_olmo, gemma, gemma2, gemma3, gemma3_text, gemma3n, gemma3n_text, gemma4,
      gemma4_text, gemma4_unified_text, glm, glm4, glm4_moe, glm4_moe_lite, glm4v_moe, glmasr, gpt-sw3,
      gpt2, gpt_bigcode, gpt_neox, gptj, granite, granite_speech, granite_speech_plus, granite_swa, granitemoe,
      granitemoe_swa, granitemoehybrid, granitemoeshared, helium, hunyuan_v1_dense, hunyuan_v1_moe, hyperclovax,
      idefics3, internlm3, internvl, iquestcoder, jais2, kolibri1, kolibri1_1, laguna, lfm2_moe, lfm3,
      lfm3_vl, llama, llama4, llama4_text, llava, llava_next, llava_next_video, llava_onevision, mamba2,
      mellum, minicpm3, minicpm_ocr, minicpmv4_6, minicpmv4_7, minimax_m2, minimax_m3_vl_text, ministral,
      ministral3, mistral, mistral3, mistral4, mixtral, modernbert-decoder, moshi, nanochat, nemotron,
      nemotron_h, olmo, olmo2, olmo3, olmoe, opt, paddleocr_vl, persimmon, phi, phi3, phimoe, qwen2, qwen2_5_vl,
      qwen2_audio, qwen2_moe, qwen2_vl, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text, qwen3_moe,
      qwen3_next, qwen3_vl, qwen3_vl_moe, sarvam_mla, seed_oss, smollm3, smolvlm, solar_open, stablelm,
      starcoder2, vaultgemma, youtu]
    raises: [bloom, zaya]
    wrong: [gpt_oss]
  gptq:
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, bert-generation, biogpt, bitnet,
      chameleon, codegen, cohere, cohere2, cohere2_moe, cohere2_vision, cohere_compass_text, ctrl, cwm,
      deepseek_v2, deepseek_v3, doge, dots1, electra, ernie4_5, ernie4_5_moe, exaone, exaone4, exaone4_5,
      exaone_moe, flex_olmo, gemma, gemma2, gemma3, gemma3_text, gemma3n, gemma3n_text, gemma4, gemma4_text,
      gemma4_unified_text, glm, glm4_moe, glm4_moe_lite, glm4v_moe, glmasr, gpt-sw3, gpt2, gpt_bigcode,
      gpt_neox, gptj, granite, granite_speech, granite_speech_plus, granite_swa, granitemoe, granitemoe_swa,
      granitemoeshared, helium, hunyuan_v1_dense, hunyuan_v1_moe, hyperclovax, idefics3, internlm3, internvl,
      iquestcoder, jais2, kolibri1, kolibri1_1, lfm2_moe, lfm3, lfm3_vl, llama, llama4, llama4_text, llava,
      llava_next, llava_next_video, llava_onevision, mellum, minimax_m2, minimax_m3_vl_text, ministral,
      ministral3, mistral, mistral3, mistral4, mixtral, modernbert-decoder, moshi, nanochat, nemotron,
      olmo, olmo2, olmo3, olmoe, opt, paddleocr_vl, persimmon, phi, phi3, phimoe, qwen2, qwen2_5_vl, qwen2_audio,
      qwen2_moe, qwen2_vl, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next,
      qwen3_vl, qwen3_vl_moe, sarvam_mla, seed_oss, smollm3, smolvlm, solar_open, stablelm, starcoder2,
      vaultgemma, youtu]
    raises: [beam, bloom, glm4, gpt_oss, minicpm3, minicpmv4_6, minicpmv4_7, zaya]
    wrong: []
  awq:
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, beam, bert-generation, biogpt,
      bitnet, chameleon, codegen, cohere, cohere2, cohere2_moe, cohere2_vision, cohere_compass_text, ctrl,
      cwm, deepseek_v2, deepseek_v3, doge, dots1, electra, ernie4_5, ernie4_5_moe, exaone, exaone4, exaone4_5,
      exaone_moe, flex_olmo, gemma, gemma2, gemma3, gemma3_text, gemma4, gemma4_text, gemma4_unified_text,
      glm, glm4, glm4_moe, glm4_moe_lite, glm4v_moe, glmasr, gpt-sw3, gpt2, gpt_bigcode, gpt_neox, gptj,
      granite, granite_speech, granite_speech_plus, granite_swa, granitemoe, granitemoe_swa, granitemoeshared,
      helium, hunyuan_v1_dense, hunyuan_v1_moe, hyperclovax, idefics3, internlm3, internvl, iquestcoder,
      jais2, kolibri1, kolibri1_1, laguna, lfm2_moe, lfm3, lfm3_vl, llama, llama4, llama4_text, llava,
      llava_next, llava_next_video, mellum, minicpm3, minicpm_ocr, minicpmv4_6, minicpmv4_7, minimax_m2,
      minimax_m3_vl_text, ministral, ministral3, mistral, mistral3, mistral4, mixtral, modernbert-decoder,
      moshi, nanochat, nemotron, olmo, olmo2, olmo3, olmoe, opt, paddleocr_vl, persimmon, phi, phi3, phimoe,
      qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen2_vl, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text,
      qwen3_5_text, qwen3_moe, qwen3_next, qwen3_vl, qwen3_vl_moe, sarvam_mla, seed_oss, smollm3, smolvlm,
      solar_open, stablelm, starcoder2, vaultgemma, youtu]
    raises: [bloom, gemma3n, gemma3n_text, gpt_oss, llava_onevision, zaya]
    wrong: []
  fp8:
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, beam, bert-generation, biogpt, bitnet,
      chameleon, codegen, cohere, cohere2, cohere2_moe, cohere_compass_text, ctrl, cwm, doge, dots1, electra,
      ernie4_5, ernie4_5_moe, exaone, exaone4, exaone_moe, flex_olmo, gemma, gemma2, gemma3_text, gemma4_unified_text,
      glm, glm4, glm4_moe, gpt-sw3, gpt2, gpt_neox, gptj, granite, granite_swa, granitemoe, granitemoe_swa,
      granitemoeshared, helium, hunyuan_v1_dense, hunyuan_v1_moe, hyperclovax, internlm3, iquestcoder,
      jais2, kolibri1, laguna, lfm2_moe, lfm3, llama, llama4_text, mellum, minimax_m2, minimax_m3_vl_text,
      ministral, ministral3, mistral, mixtral, modernbert-decoder, moshi, nanochat, nemotron, olmo, olmo2,
      olmo3, olmoe, opt, persimmon, phi, phi3, phimoe, qwen2, qwen2_moe, qwen3, qwen3_moe, qwen3_next,
      seed_oss, smollm3, solar_open, stablelm, starcoder2, vaultgemma]
    raises: [bloom, gpt_oss, zaya]
    wrong: []
  mxfp4:
    loads: [gpt_oss]
    raises: []
    wrong: []
  modelopt:
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, beam, bert-generation, biogpt,
      bitnet, chameleon, codegen, cohere, cohere2, cohere2_moe, cohere2_vision, cohere_compass_text, ctrl,
      cwm, deepseek_v2, deepseek_v3, doge, dots1, electra, ernie4_5, ernie4_5_moe, exaone, exaone4, exaone4_5,
      falcon_h1, flex_olmo, gemma, gemma2, gemma3, gemma3_text, gemma4, gemma4_text, gemma4_unified_text,
      glm, glm4, glm4_moe, glm4_moe_lite, glm4v_moe, glmasr, gpt-sw3, gpt2, gpt_bigcode, gpt_neox, gptj,
      granite, granite_speech, granite_speech_plus, granite_swa, granitemoe, granitemoe_swa, granitemoehybrid,
      granitemoeshared, helium, hunyuan_v1_dense, hunyuan_v1_moe, hyperclovax, idefics3, internlm3, internvl,
      iquestcoder, jais2, kolibri1, kolibri1_1, laguna, lfm2_moe, lfm3, lfm3_vl, llama, llama4, llama4_text,
      llava, llava_next, llava_next_video, llava_onevision, mamba2, mellum, minicpm3, minicpm_ocr, minicpmv4_6,
      minicpmv4_7, minimax_m2, minimax_m3_vl_text, ministral, ministral3, mistral, mistral3, mistral4,
      mixtral, modernbert-decoder, moshi, nanochat, nemotron, nemotron_h, olmo, olmo2, olmo3, olmoe, opt,
      paddleocr_vl, persimmon, phi, phi3, phimoe, qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen2_vl,
      qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next, qwen3_vl, qwen3_vl_moe,
      sarvam_mla, seed_oss, smollm3, smolvlm, solar_open, stablelm, starcoder2, vaultgemma, youtu]
    raises: [bloom, gpt_oss, zaya]
    wrong: [exaone_moe, gemma3n, gemma3n_text]
sglang:
  version: 1.0.1
  lacks: [bailing_hybrid, bamba, big_bird, biogpt, bloom, deepseek_vl, deepseek_vl_hybrid, falcon, falcon_mamba,
    git, gpt_neo, gpt_neox_japanese, inkling2_loop_text, inkling2_text, inkling_text, jamba, janus, lara_mini,
    mamba, megatron-bert, minicpm_ocr, mpt, olmo_hybrid, qwen4_exp_text, qwen4_moe_text, qwen4_text, rembert,
    roformer, xglm]
  compressed-tensors:
    loads: [apertus, arcee, cohere, cohere2, cohere2_moe, deepseek_v2, deepseek_v3, ernie4_5_moe, flint,
      gemma, gemma2, gemma3_text, glm4, glm4_moe_lite, glm4v, glm_ocr, glmasr, gpt-sw3, gpt2, gpt_bigcode,
      gptj, granite, granite_swa, granitemoe, granitemoe_swa, granitemoehybrid, granitemoeshared, hy_v3,
      internlm3, iquestcoder, laguna, lfm2_vl, lfm3, llama, llama4, llava, mellum, minicpmv4_6, minicpmv4_7,
      minimax_m2, ministral3, mistral, mistral3, mixtral, muse_glimmer, olmo2, olmo3, olmoe, opt, paddleocr_vl,
      phi3, qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text,
      qwen3_5_text, qwen3_moe, qwen3_next, qwen3_omni_moe, qwen3_vl, qwen3_vl_moe, sarvam_mla, starcoder2,
      voxtral]
    raises: [afmoe, apertus1p5, apertus1p5_text, aya_vision, beam, bitnet, chameleon, cohere_compass,
      cohere_compass_text, ctrl, cwm, diffllama, dots1, emu3, ernie4_5, exaone4_5, fast_vlm, fun_asr_nano,
      fuyu, got_ocr2, gpt_neox, granite_docling, helium, hyperclovax, idefics2, idefics3, jais2, llava_next,
      llava_next_video, llava_onevision, minicpm3, ministral, nanochat, nemotron, omniasr, qwen2_5_omni_thinker,
      qwen3_omni_moe_thinker, recurrent_gemma, seed_oss, smollm3, smolvlm, solar_open, stablelm, vaultgemma,
      vibevoice_asr, video_llama_3, video_llava, vipllava, youtu]
    wrong: [gpt_oss]
  gptq:
    loads: [apertus, apertus1p5, apertus1p5_text, arcee, aya_vision, bitnet, chameleon, cohere, cohere2,
      cohere2_moe, cohere_compass, cohere_compass_text, ctrl, cwm, diffllama, dots1, emu3, ernie4_5, ernie4_5_moe,
      exaone4_5, fast_vlm, flint, fun_asr_nano, fuyu, gemma, gemma2, gemma3_text, glm4, glm4v, glm_ocr,
      glmasr, got_ocr2, gpt-sw3, gpt2, gpt_neox, gptj, granite, granite_docling, granite_swa, granitemoe,
      granitemoe_swa, granitemoeshared, helium, hy_v3, hyperclovax, idefics2, idefics3, internlm3, iquestcoder,
      jais2, laguna, lfm2_vl, lfm3, llama, llama4, llava, llava_next, llava_next_video, llava_onevision,
      mellum, minicpmv4_6, minicpmv4_7, minimax_m2, ministral, ministral3, mistral, mistral3, mixtral,
      muse_glimmer, nanochat, nemotron, olmo2, olmo3, olmoe, omniasr, opt, paddleocr_vl, phi3, qwen2,
      qwen2_5_omni_thinker, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text,
      qwen3_5_text, qwen3_moe, qwen3_next, qwen3_omni_moe, qwen3_omni_moe_thinker, qwen3_vl, qwen3_vl_moe,
      recurrent_gemma, seed_oss, smollm3, smolvlm, solar_open, starcoder2, vaultgemma, vibevoice_asr,
      video_llama_3, video_llava, vipllava]
    raises: [afmoe, beam, gpt_bigcode, stablelm, voxtral]
    wrong: [gpt_oss]
  awq:
    loads: [apertus, apertus1p5, apertus1p5_text, arcee, aya_vision, bitnet, chameleon, cohere, cohere2,
      cohere2_moe, cohere_compass, cohere_compass_text, ctrl, cwm, diffllama, dots1, emu3, ernie4_5, ernie4_5_moe,
      exaone4_5, fast_vlm, flint, fun_asr_nano, fuyu, gemma, gemma2, gemma3_text, glm4, glmasr, got_ocr2,
      gpt-sw3, gpt2, gpt_bigcode, gpt_neox, gptj, granite, granite_docling, granite_swa, granitemoe, granitemoe_swa,
      granitemoeshared, helium, hy_v3, hyperclovax, idefics2, idefics3, internlm3, iquestcoder, jais2,
      laguna, lfm3, llama, llama4, llava_next, llava_next_video, llava_onevision, mellum, minimax_m2,
      ministral, ministral3, mistral, mixtral, nanochat, nemotron, olmo2, olmo3, olmoe, omniasr, opt,
      phi3, qwen2, qwen2_5_omni_thinker, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen3, qwen3_5, qwen3_5_moe,
      qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next, qwen3_omni_moe_thinker, qwen3_vl, qwen3_vl_moe,
      recurrent_gemma, seed_oss, smollm3, smolvlm, solar_open, starcoder2, vaultgemma, vibevoice_asr,
      video_llama_3, video_llava, vipllava, youtu]
    raises: [afmoe, beam, llava, minicpm3, minicpmv4_6, minicpmv4_7, muse_glimmer, stablelm]
    wrong: [glm4v, gpt_oss, qwen3_omni_moe, voxtral]
  fp8:
    loads: [afmoe, apertus, apertus1p5_text, arcee, bitnet, chameleon, cohere, cohere2, cohere2_moe, cohere_compass_text,
      ctrl, cwm, diffllama, dots1, ernie4_5, ernie4_5_moe, flint, fuyu, gemma, gemma2, gemma3_text, glm4,
      gpt-sw3, gpt2, gpt_neox, gptj, granite, granite_swa, granitemoe, granitemoe_swa, granitemoeshared,
      helium, hy_v3, hyperclovax, jais2, laguna, lfm3, mellum, minimax_m2, ministral, mixtral, nanochat,
      nemotron, olmo2, olmo3, olmoe, opt, qwen2, qwen2_moe, qwen3, qwen3_moe, recurrent_gemma, seed_oss,
      smollm3, solar_open, starcoder2, vaultgemma]
    raises: [beam, stablelm]
    wrong: [gpt_oss, internlm3, iquestcoder, llama, ministral3, mistral, phi3]
  mxfp4:
    loads: [gpt_oss]
    raises: []
    wrong: []
  modelopt:
    loads: [afmoe, apertus, arcee, cohere, cohere2, cohere2_moe, deepseek_v2, deepseek_v3, ernie4_5_moe,
      flint, gemma, gemma2, gemma3_text, glm4, glm4_moe_lite, glmasr, gpt-sw3, gpt2, gpt_bigcode, granite,
      granite_swa, granitemoe, granitemoe_swa, granitemoehybrid, granitemoeshared, hy_v3, internlm3, iquestcoder,
      laguna, lfm3, llama, llama4, mellum, minicpm3, minicpmv4_6, minicpmv4_7, minimax_m2, ministral3,
      mistral, mixtral, muse_glimmer, olmo2, olmo3, olmoe, opt, phi3, qwen2, qwen2_5_vl, qwen2_audio,
      qwen2_moe, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text, qwen3_moe, qwen3_next, qwen3_vl,
      qwen3_vl_moe, sarvam_mla, starcoder2]
    raises: [beam, qwen3_omni_moe, stablelm]
    wrong: [apertus1p5, apertus1p5_text, aya_vision, bitnet, chameleon, cohere_compass, cohere_compass_text,
      ctrl, cwm, diffllama, dots1, emu3, ernie4_5, exaone4_5, fast_vlm, fun_asr_nano, fuyu, glm4v, got_ocr2,
      gpt_neox, gpt_oss, gptj, granite_docling, helium, hyperclovax, idefics2, idefics3, jais2, llava,
      llava_next, llava_next_video, llava_onevision, ministral, nanochat, nemotron, omniasr, qwen2_5_omni_thinker,
      qwen3_omni_moe_thinker, recurrent_gemma, seed_oss, smollm3, smolvlm, solar_open, vaultgemma, vibevoice_asr,
      video_llama_3, video_llava, vipllava, voxtral, youtu]
exllamav3:
  version: 1.7.4
  loads: [AfmoeForCausalLM, ApertusForCausalLM, ArceeForCausalLM, Cohere2ForCausalLM, CohereForCausalLM,
    DeepseekV3ForCausalLM, Dots1ForCausalLM, Ernie4_5_MoeForCausalLM, Exaone4ForCausalLM, Gemma2ForCausalLM,
    Gemma3ForConditionalGeneration, Gemma4ForConditionalGeneration, Gemma4UnifiedForConditionalGeneration,
    Glm4ForCausalLM, Glm4MoeForCausalLM, Glm4MoeLiteForCausalLM, Glm4vForConditionalGeneration, Glm4vMoeForConditionalGeneration,
    GlmMoeDsaForCausalLM, GptOssForCausalLM, HYV3ForCausalLM, HyperCLOVAXForCausalLM, Lfm2ForCausalLM,
    Lfm2MoeForCausalLM, Lfm2VlForConditionalGeneration, Lfm3ForCausalLM, Lfm3VlForConditionalGeneration,
    LlamaForCausalLM, MiniMaxM2ForCausalLM, Ministral3ForCausalLM, Mistral3ForConditionalGeneration, MistralForCausalLM,
    MixtralForCausalLM, MuseGlimmerForConditionalGeneration, NemotronHForCausalLM, Olmo3ForCausalLM, Phi3ForCausalLM,
    Qwen2ForCausalLM, Qwen2_5_VLForConditionalGeneration, Qwen3ForCausalLM, Qwen3MoeForCausalLM, Qwen3NextForCausalLM,
    Qwen3VLForConditionalGeneration, Qwen3VLMoeForConditionalGeneration, Qwen3_5ForConditionalGeneration,
    Qwen3_5MoeForConditionalGeneration, Qwen4ExpForConditionalGeneration, Qwen4ForConditionalGeneration,
    Qwen4MoeForConditionalGeneration, SeedOssForCausalLM, SmolLM3ForCausalLM, SolarOpenForCausalLM]
  raises: []
  wrong: [LagunaForCausalLM, Mistral3ForConditionalGeneration mistral4]
  untried: [BailingMoeV3ForCausalLM, DFlash2DraftModel, DFlashDraftModel, DFlashLagunaForCausalLM, DeciLMForCausalLM,
    DeepseekV41ForCausalLM, DeepseekV4ForCausalLM, Ernie4_5_ForCausalLM, Gemma3ForCausalLM, Gemma4AssistantForCausalLM,
    Glm5NextForConditionalGeneration, HCXVisionV2ForCausalLM, HYV4FlashForConditionalGeneration, IQuestCoderForCausalLM,
    Inkling2LoopForConditionalGeneration, KimiLinearForCausalLM, MiMoForCausalLM, MiMoV2ForCausalLM, MuseGlimmerAssistantModel,
    NanbeigeForCausalLM, NemotronH_Omni_Reasoning_V3, OlmoHybridForCausalLM, Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM,
    Qwen4ForCausalLM, Qwen4MoeForCausalLM, SenseNovaLoopForConditionalGeneration, Spark2_5ForCausalLM,
    Step3p5ForCausalLM, Step3p7ForConditionalGeneration]
  dense:
    DeepseekV3ForCausalLM: [self_attn.kv_b_proj]
    Glm4ForCausalLM: [mlp.gate_up_proj]
    Glm4MoeLiteForCausalLM: [self_attn.kv_b_proj]
    Glm4vForConditionalGeneration: [mlp.gate_up_proj]
    GlmMoeDsaForCausalLM: [self_attn.kv_b_proj]
    Phi3ForCausalLM: [mlp.gate_up_proj, self_attn.qkv_proj]
  ignores:
    Ernie4_5_MoeForCausalLM: [mlp.moe_statics.e_score_correction_bias]
    MiniMaxM2ForCausalLM: [block_sparse_moe.e_score_correction_bias]
  table: {DeepseekV4ForCausalLM: embed, Gemma3ForCausalLM: .model.embed_tokens, Qwen3_5ForCausalLM: model.language_model.embed_tokens,
    Qwen3_5MoeForCausalLM: model.language_model.embed_tokens, Qwen4ForCausalLM: model.language_model.embed_tokens,
    Qwen4MoeForCausalLM: model.language_model.embed_tokens}
