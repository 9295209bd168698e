// KVCacheX: attention, recency and the caller's hints, with one set of 384 for all layers
kvx.policy @kvcachex heavy 240 tokens recent 128 tokens pin_first 16 slack 64
                     scope all_layers window 64 every 12 decay 0.92 {
  %zero = arith.constant 0.0 : f32
  %bonus = arith.constant 2.0 : f32
  %sum = kvx.signal attention
  %last = kvx.signal last_attention

  %sum_weight = arith.constant 0.7 : f32
  %last_weight = arith.constant 0.3 : f32
  %of_sum = arith.mulf %sum_weight, %sum : f32
  %of_last = arith.mulf %last_weight, %last : f32
  %blend = arith.addf %of_sum, %of_last : f32
  %attention = kvx.normalize %blend

  // In decode, any real attention protects a token.
  %attention_weight = arith.constant 0.45 : f32
  %threshold = arith.constant 0.002 : f32
  %decode_score = arith.mulf %attention_weight, %attention : f32
  %attended = arith.cmpf oge, %attention, %threshold : f32

  // In the prompt, any head's vote does.
  %votes = kvx.signal votes
  %score_weight = arith.constant 0.65 : f32
  %support_weight = arith.constant 0.35 : f32
  %relative_sum = kvx.normalize %sum
  %relative_votes = kvx.normalize %votes
  %of_score = arith.mulf %score_weight, %relative_sum : f32
  %of_support = arith.mulf %support_weight, %relative_votes : f32
  %prompt_score = arith.addf %of_score, %of_support : f32
  %voted = arith.cmpf ogt, %votes, %zero : f32

  %prompt = kvx.signal prompt
  %in_prompt = arith.cmpf ogt, %prompt, %zero : f32
  %score = arith.select %in_prompt, %prompt_score, %decode_score : f32
  %protected = arith.select %in_prompt, %voted, %attended : i1
  %protection = arith.select %protected, %bonus, %zero : f32

  %recency = kvx.signal recency
  %recency_weight = arith.constant 0.2 : f32
  %of_recency = arith.mulf %recency_weight, %recency : f32

  // Attention stands in for a missing hint.
  %hint = kvx.signal hint
  %hint_weight = arith.constant 0.35 : f32
  %missing = arith.cmpf uno, %hint, %hint : f32
  %importance = arith.select %missing, %attention, %hint : f32
  %of_hint = arith.mulf %hint_weight, %importance : f32

  %with_recency = arith.addf %score, %of_recency : f32
  %with_hint = arith.addf %with_recency, %of_hint : f32
  %priority = arith.addf %with_hint, %protection : f32
  kvx.yield %priority
}
