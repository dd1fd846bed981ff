# What each engine's loader does with a quantized head or table. tests/sweep_tables.py writes this.
transformers:
  compressed-tensors head:
    fails: []
  compressed-tensors table:
    fails: []
  compressed-tensors tied table:
    fails: []
vllm:
  compressed-tensors head:
    fails: [bert-generation, biogpt, cohere, cohere2, cohere2_moe, cohere2_vision, electra, exaone_moe,
      falcon_h1, gemma2, gemma3n_text, gpt-sw3, gpt2, mamba2, modernbert-decoder, opt, qwen3_next]
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, beam, bitnet, chameleon, codegen,
      cohere_compass_text, ctrl, cwm, deepseek_v2, deepseek_v3, doge, dots1, ernie4_5, ernie4_5_moe, exaone,
      exaone4, exaone4_5, flex_olmo, gemma, gemma3, gemma3_text, gemma4, gemma4_text, gemma4_unified_text,
      glm, glm4, glm4_moe, glm4_moe_lite, glm4v_moe, glmasr, gpt_bigcode, gpt_neox, gptj, granite, granite_speech,
      granite_speech_plus, granite_swa, granitemoe, granitemoe_swa, granitemoehybrid, granitemoeshared,
      helium, hunyuan_v1_dense, hunyuan_v1_moe, hyperclovax, idefics3, internlm3, internvl, iquestcoder,
      jais2, kolibri1, kolibri1_1, laguna, lfm2_moe, lfm3, lfm3_vl, llama, llama4, llama4_text, llava,
      llava_next, llava_next_video, llava_onevision, mellum, minicpm3, minicpm_ocr, minicpmv4_6, minicpmv4_7,
      minimax_m2, minimax_m3_vl_text, ministral, ministral3, mistral, mistral3, mistral4, mixtral, moshi,
      nanochat, nemotron, nemotron_h, olmo, olmo2, olmo3, olmoe, paddleocr_vl, persimmon, phi, phi3, phimoe,
      qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen2_vl, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text,
      qwen3_5_text, qwen3_moe, qwen3_vl, qwen3_vl_moe, sarvam_mla, seed_oss, smollm3, smolvlm, solar_open,
      stablelm, starcoder2, vaultgemma, youtu]
  compressed-tensors table:
    fails: [afmoe, bert-generation, biogpt, cohere, cohere2, cohere2_moe, cohere2_vision, electra, exaone4_5,
      exaone_moe, falcon_h1, gemma, gemma2, gemma3n_text, gemma4_unified_text, glm4_moe, glm4v_moe, glmasr,
      gpt-sw3, gpt2, granite_speech, granite_speech_plus, granitemoe, granitemoehybrid, idefics3, lfm2_moe,
      llama4, llava, llava_next, llava_next_video, mamba2, minicpm3, minicpm_ocr, minicpmv4_6, minicpmv4_7,
      mistral3, mixtral, modernbert-decoder, nemotron, opt, qwen3_5, qwen3_5_moe, qwen3_5_moe_text, qwen3_5_text,
      qwen3_next, smolvlm, vaultgemma]
    loads: [apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, beam, bitnet, chameleon, codegen,
      cohere_compass_text, ctrl, cwm, deepseek_v2, deepseek_v3, doge, dots1, ernie4_5, ernie4_5_moe, exaone,
      exaone4, flex_olmo, gemma3, gemma3_text, gemma4, gemma4_text, glm, glm4, glm4_moe_lite, gpt_bigcode,
      gpt_neox, gptj, granite, granite_swa, granitemoe_swa, granitemoeshared, helium, hunyuan_v1_dense,
      hunyuan_v1_moe, hyperclovax, internlm3, internvl, iquestcoder, jais2, kolibri1, kolibri1_1, laguna,
      lfm3, lfm3_vl, llama, llama4_text, llava_onevision, mellum, minimax_m2, minimax_m3_vl_text, ministral,
      ministral3, mistral, mistral4, moshi, nanochat, nemotron_h, olmo, olmo2, olmo3, olmoe, paddleocr_vl,
      persimmon, phi, phi3, phimoe, qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen2_vl, qwen3, qwen3_moe,
      qwen3_vl, qwen3_vl_moe, sarvam_mla, seed_oss, smollm3, solar_open, stablelm, starcoder2, youtu]
  gptq head:
    fails: [bert-generation, biogpt, cohere, cohere2, cohere2_moe, cohere2_vision, electra, exaone_moe,
      gemma2, gemma3n_text, gpt-sw3, gpt2, gpt_neox, modernbert-decoder, opt, qwen3_next]
    loads: [afmoe, apertus, apertus1p5_text, arcee, aria_text, axk1, axk2, bitnet, chameleon, codegen,
      cohere_compass_text, ctrl, cwm, deepseek_v2, deepseek_v3, doge, dots1, ernie4_5, ernie4_5_moe, exaone,
      exaone4, exaone4_5, flex_olmo, gemma, gemma3, gemma3_text, gemma4, gemma4_text, gemma4_unified_text,
      glm, glm4_moe, glm4_moe_lite, glm4v_moe, glmasr, gpt_bigcode, gptj, granite, granite_speech, granite_speech_plus,
      granite_swa, granitemoe, granitemoe_swa, granitemoeshared, helium, hunyuan_v1_dense, hunyuan_v1_moe,
      hyperclovax, idefics3, internlm3, internvl, iquestcoder, jais2, kolibri1, kolibri1_1, lfm2_moe,
      lfm3, lfm3_vl, llama, llama4, llama4_text, llava, llava_next, llava_next_video, llava_onevision,
      mellum, minimax_m2, minimax_m3_vl_text, ministral, ministral3, mistral, mistral3, mistral4, mixtral,
      moshi, nanochat, nemotron, olmo, olmo2, olmo3, olmoe, paddleocr_vl, persimmon, phi, phi3, phimoe,
      qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen2_vl, qwen3, qwen3_5, qwen3_5_moe, qwen3_5_moe_text,
      qwen3_5_text, qwen3_moe, qwen3_vl, qwen3_vl_moe, sarvam_mla, seed_oss, smollm3, smolvlm, solar_open,
      stablelm, starcoder2, vaultgemma, youtu]
sglang:
  compressed-tensors head:
    fails: [cohere, cohere2, cohere2_moe, gemma, gemma2, gemma3_text, gpt-sw3, gpt2, gpt_bigcode, gptj,
      minimax_m2, mixtral, opt, qwen3_5_moe_text, qwen3_5_text]
    loads: [apertus, arcee, deepseek_v2, deepseek_v3, ernie4_5_moe, flint, glm4, glm4_moe_lite, glm4v,
      glm_ocr, glmasr, granite, granite_swa, granitemoe, granitemoe_swa, granitemoehybrid, granitemoeshared,
      hy_v3, internlm3, iquestcoder, laguna, lfm2_vl, lfm3, llama, llama4, llava, mellum, minicpmv4_6,
      minicpmv4_7, ministral3, mistral, mistral3, muse_glimmer, olmo2, olmo3, olmoe, paddleocr_vl, phi3,
      qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe, qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen3_next, qwen3_omni_moe,
      qwen3_vl, qwen3_vl_moe, sarvam_mla, starcoder2, voxtral]
  gptq head:
    fails: [cohere, cohere2, cohere2_moe, cohere_compass, gemma, gemma2, gpt-sw3, gpt2, gptj, minimax_m2,
      mixtral, opt, qwen2_5_omni_thinker, qwen3_5_moe_text, qwen3_5_text]
    loads: [apertus, apertus1p5, apertus1p5_text, arcee, aya_vision, bitnet, chameleon, cohere_compass_text,
      ctrl, cwm, diffllama, dots1, emu3, ernie4_5, ernie4_5_moe, exaone4_5, flint, fun_asr_nano, fuyu,
      gemma3_text, glm4, glm4v, glm_ocr, glmasr, got_ocr2, gpt_neox, granite, granite_docling, granite_swa,
      granitemoe, granitemoe_swa, granitemoeshared, helium, hy_v3, hyperclovax, idefics2, idefics3, internlm3,
      iquestcoder, jais2, laguna, lfm2_vl, lfm3, llama, llama4, llava, llava_next, llava_next_video, llava_onevision,
      mellum, minicpmv4_6, minicpmv4_7, ministral, ministral3, mistral, mistral3, muse_glimmer, nanochat,
      nemotron, olmo2, olmo3, olmoe, omniasr, paddleocr_vl, phi3, qwen2, qwen2_5_vl, qwen2_audio, qwen2_moe,
      qwen3, qwen3_5, qwen3_5_moe, qwen3_moe, qwen3_next, qwen3_omni_moe, qwen3_omni_moe_thinker, qwen3_vl,
      qwen3_vl_moe, recurrent_gemma, seed_oss, smollm3, smolvlm, solar_open, starcoder2, vaultgemma, vibevoice_asr,
      video_llama_3, video_llava, vipllava]
