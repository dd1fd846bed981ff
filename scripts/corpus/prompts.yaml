# What build.py samples. A prompt is a template with each {field} drawn from `fields`.
# `chat` jobs go through the model's template; the others continue the prompt as a document.
jobs:
  - kind: prose
    model: HuggingFaceTB/SmolLM2-360M
    rows: 384
    temperature: 1.0
    prompts: [""]
  - kind: prose
    model: HuggingFaceTB/SmolLM2-360M
    rows: 256
    temperature: 0.95
    prompts:
      - "{subject} - history and background\n\n"
      - "{place}, {month} {year} (news wire) -"
      - "Posted on {month} {year}\n\nLast week I"
      - "Review: the new"
      - "The {year} season was"
      - "Chapter {number}\n\n\""
      - "Born in {place} in {year},"
      - "In {month} {year}, the"
      - "Abstract. We study"
      - "The album was released in {month} {year} and"
      - "Section {number}. The parties agree that"
      - "Interview: {subject}\n\nQ:"
  - kind: code
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    chat: true
    rows: 128
    temperature: 0.8
    prompts:
      - "Write {program} in {programming}."
      - "Write unit tests in {programming} for {program}."
      - "Show {program} in {programming}, with error handling. Code only."
  - kind: mathematics
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    chat: true
    rows: 128
    temperature: 0.8
    prompts:
      - "Pose a problem about {mathematics} that uses the number {number}, then solve it step by step."
      - "State and prove a result about {mathematics}, using LaTeX."
      - "Work through a numerical example of {mathematics}."
  - kind: chat
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    chat: true
    rows: 128
    temperature: 0.9
    prompts:
      - "Can you explain {subject} to a twelve-year-old?"
      - "I have three days in {place} in {month}. What should I do?"
      - "Write a short story in which {subject} matters."
      - "Draft an email asking my manager for time to study {subject}."
      - "Give me a Markdown table of facts about {subject}."
      - "Return a JSON object that describes {place}."
      - "what do people usually get wrong about {subject}"
  - kind: languages
    model: ibm-granite/granite-3.1-1b-a400m-instruct
    chat: true
    rows: 128
    temperature: 0.8
    prompts:
      - "Schreibe auf Deutsch einen Zeitungsartikel über {place}."
      - "Erkläre auf Deutsch ausführlich dieses Thema: {subject}."
      - "Raconte en français une histoire qui se passe à {place}."
      - "Explique en français le sujet suivant : {subject}."
      - "Escribe en español una guía de viaje de {place}."
      - "Explica en español este tema: {subject}."
      - "Escreva em português um artigo sobre {place}."
      - "Spiega in italiano questo argomento: {subject}."
      - "Schrijf in het Nederlands een brief vanuit {place}."
      - "Napiš česky článek o městě {place}."
      - "请用中文详细介绍这个主题:{subject}。"
      - "请用中文写一篇关于{place}的游记。"
      - "次のテーマについて日本語で説明してください:{subject}。"
      - "다음 주제를 한국어로 설명해 주세요: {subject}."
      - "اكتب مقالاً باللغة العربية عن مدينة {place}."
  - kind: prose
    model: HuggingFaceTB/SmolLM2-360M
    rows: 384
    temperature: 0.95
    prompts:
      - "{place} in {year}: a short history\n\n"
      - "{place}, {month} {year} (news wire) - Officials"
      - "Obituary. She moved to {place} in {year} and"
      - "Match report: {place} won"
      - "The film, shot in {place} in {year},"
      - "The company, founded in {place} in {year},"
      - "The expedition left in {month} {year}"
      - "Opinion: we are wrong about {subject}\n\n"
      - "Letters, {month} {year}\n\nMy dear friend,"
      - "The council met on {number} occasions in {year} to"
      - "Book review: a new history of {subject}\n\n"
      - "The building was completed in {year} and"

fields:
  subject: [volcanoes, the printing press, jazz, inflation, vaccines, chess, the Roman navy, beekeeping,
    black holes, contract law, sourdough bread, cricket, railways, coral reefs, opera, sleep, the Silk Road,
    solar power, elections, photography, glaciers, insurance, medieval castles, antibiotics, football tactics,
    bird migration, silent films, bridges, tea, the immune system, video games, stoicism, radio, pottery,
    hurricanes, supply chains, poetry, dinosaurs, satellites, gardening]
  place: [Lisbon, Nairobi, Osaka, Chicago, Glasgow, Lima, Mumbai, Cairo, Melbourne, Oslo, Toronto, Seoul,
    Naples, Istanbul, Hanoi, Prague, Boston, Lagos, Shanghai, Marseille, Hamburg, Havana]
  month: [January, February, March, April, May, June, July, August, September, October, November, December]
  year: [1789, 1848, 1862, 1905, 1917, 1929, 1942, 1956, 1968, 1974, 1985, 1993, 1999, 2004, 2008, 2013, 2019]
  number: [3, 4, 7, 9, 12, 15, 18, 24, 31, 42, 64]
  programming: [Python, Python, JavaScript, TypeScript, Rust, Go, C, C++, Java, C#, Bash, Ruby, Kotlin, PHP]
  program: [an LRU cache, a CSV parser, a binary search tree, a rate limiter, an HTTP client with retries,
    a matrix multiplication, a thread pool, a to-do list stored with SQL, a tokenizer for arithmetic,
    a shortest-path search, a log file analyser, a date formatter, a REST endpoint, a priority queue,
    a directory backup tool, a linear regression, a form validator, a ring buffer]
  mathematics: [quadratic equations, prime numbers, conditional probability, integration by parts, eigenvalues,
    compound interest, triangles, modular arithmetic, geometric series, fractions, differential equations,
    combinatorics, limits, group theory, percentages, variance, complex numbers, speed and distance]
