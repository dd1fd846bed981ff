# Model-written rows for what the sampled models do badly: tool calls, more scripts, machine formats.
- kind: tools
  tools:
    - {type: function, function: {name: get_forecast, description: Weather forecast for a city., parameters: {type: object, properties: {city: {type: string}, days: {type: integer, minimum: 1, maximum: 7}}, required: [city]}}}
  messages:
    - {role: user, content: "Will I need an umbrella in Bergen this weekend?"}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: get_forecast, arguments: {city: Bergen, days: 3}}}]}
    - {role: tool, content: '[{"day": "Fri", "rain_mm": 0.2, "high_c": 11}, {"day": "Sat", "rain_mm": 18.5, "high_c": 9}, {"day": "Sun", "rain_mm": 6.1, "high_c": 10}]'}
    - {role: assistant, content: "Yes. Saturday brings about 18 mm of rain and Sunday about 6 mm, with highs near 10 °C. Friday stays almost dry."}
- kind: tools
  tools:
    - {type: function, function: {name: run_sql, description: Run a read-only query on the shop database., parameters: {type: object, properties: {query: {type: string}}, required: [query]}}}
  messages:
    - {role: system, content: "You answer questions about sales. Query before you answer."}
    - {role: user, content: "Which three categories earned the most last quarter?"}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: run_sql, arguments: {query: "SELECT category, SUM(price * quantity) AS revenue FROM orders WHERE quarter = 3 GROUP BY 1 ORDER BY 2 DESC LIMIT 3;"}}}]}
    - {role: tool, content: '{"error": "column \"category\" does not exist", "hint": "see products.category"}'}
    - {role: assistant, content: "The category is on another table, so I will join it.", tool_calls: [{type: function, function: {name: run_sql, arguments: {query: "SELECT p.category, SUM(o.price * o.quantity) AS revenue FROM orders o JOIN products p ON p.id = o.product_id WHERE o.quarter = 3 GROUP BY 1 ORDER BY 2 DESC LIMIT 3;"}}}]}
    - {role: tool, content: '{"rows": [["garden", 84210.5], ["kitchen", 61877.0], ["lighting", 40932.25]]}'}
    - {role: assistant, content: "| Category | Revenue |\n|---|---:|\n| Garden | 84,210.50 |\n| Kitchen | 61,877.00 |\n| Lighting | 40,932.25 |"}
- kind: tools
  tools:
    - {type: function, function: {name: shell, description: Run a command in the repository., parameters: {type: object, properties: {command: {type: string}, timeout: {type: number}}, required: [command]}}}
    - {type: function, function: {name: edit_file, description: Replace text in a file., parameters: {type: object, properties: {path: {type: string}, old: {type: string}, new: {type: string}}, required: [path, old, new]}}}
  messages:
    - {role: user, content: "The pagination test fails. Please fix it."}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: shell, arguments: {command: "pytest -x -q tests/test_pages.py", timeout: 60}}}]}
    - {role: tool, content: "F\n    def test_last_page():\n>       assert page_count(21, per_page=10) == 3\nE       assert 2 == 3\nE        +  where 2 = page_count(21, per_page=10)\n\ntests/test_pages.py:14: AssertionError\n1 failed in 0.04s"}
    - {role: assistant, content: "The division rounds down and loses the partial page.", tool_calls: [{type: function, function: {name: edit_file, arguments: {path: app/pages.py, old: "return total // per_page", new: "return -(-total // per_page)"}}}]}
    - {role: tool, content: '{"replaced": 1}'}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: shell, arguments: {command: "pytest -q"}}}]}
    - {role: tool, content: "38 passed in 1.92s"}
    - {role: assistant, content: "`page_count` now rounds up, so 21 items make three pages. All 38 tests pass."}
- kind: tools
  tools:
    - {type: function, function: {name: create_event, description: Add an event to the calendar., parameters: {type: object, properties: {title: {type: string}, start: {type: string, format: date-time}, minutes: {type: integer}, remind: {type: boolean}}, required: [title, start]}}}
  messages:
    - {role: user, content: "Trag bitte für den 14. März 2025 um halb zehn einen Zahnarzttermin ein, 45 Minuten."}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: create_event, arguments: {title: Zahnarzt, start: "2025-03-14T09:30:00+01:00", minutes: 45, remind: true}}}]}
    - {role: tool, content: '{"id": "evt_7c41e0", "status": "created", "conflicts": [{"title": "Teamrunde", "start": "10:00"}]}'}
    - {role: assistant, content: "Der Termin steht. Er überschneidet sich um 15 Minuten mit der Teamrunde um 10 Uhr. Soll ich sie verschieben?"}
- kind: tools
  tools:
    - {type: function, function: {name: convert, description: Convert an amount between currencies., parameters: {type: object, properties: {amount: {type: number}, source: {type: string}, target: {type: string}}, required: [amount, source, target]}}}
  messages:
    - {role: user, content: "两千元人民币能换多少日元和欧元?"}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: convert, arguments: {amount: 2000, source: CNY, target: JPY}}}, {type: function, function: {name: convert, arguments: {amount: 2000, source: CNY, target: EUR}}}]}
    - {role: tool, content: '{"amount": 41360, "rate": 20.68}'}
    - {role: tool, content: '{"amount": 256.4, "rate": 0.1282}'}
    - {role: assistant, content: "按当前汇率,两千元约合 41360 日元或 256.4 欧元。银行可能另收手续费。"}
- kind: tools
  tools:
    - {type: function, function: {name: search_manual, description: Search the product manuals., parameters: {type: object, properties: {query: {type: string}, top_k: {type: integer}, filters: {type: object}}, required: [query]}}}
  messages:
    - {role: user, content: "my dishwasher shows E24 and there's water in the bottom"}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: search_manual, arguments: {query: "error E24 standing water", top_k: 2, filters: {product: dishwasher, language: en}}}}]}
    - {role: tool, content: '{"results": [{"page": 41, "score": 0.91, "text": "E24: drainage blocked. Unplug, clean the filter, check the hose for kinks."}, {"page": 33, "score": 0.64, "text": "Turn the filter anticlockwise to remove it."}]}'}
    - {role: assistant, content: "E24 means it cannot drain (page 41).\n\n1. Unplug the machine.\n2. Turn the filter anticlockwise, lift it out and rinse it.\n3. Straighten any kink in the drain hose.\n\nIf the code returns, the pump needs a repair."}
- kind: tools
  tools:
    - {type: function, function: {name: python, description: Run Python code and return what it prints., parameters: {type: object, properties: {code: {type: string}}, required: [code]}}}
  messages:
    - {role: user, content: "What is the monthly payment on 180,000 over 25 years at 4.2%?"}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: python, arguments: {code: "r, n = 0.042 / 12, 25 * 12\nprint(round(180_000 * r / (1 - (1 + r) ** -n)))"}}}]}
    - {role: tool, content: "970"}
    - {role: assistant, content: "About **970** a month, from $P r / (1 - (1 + r)^{-n})$ with $r = 0.0035$ and $n = 300$."}
- kind: tools
  tools:
    - {type: function, function: {name: cancel_order, description: Cancel an order that has not shipped., parameters: {type: object, properties: {order_id: {type: string}, reason: {type: string, enum: [duplicate, late, other]}}, required: [order_id]}}}
  messages:
    - {role: user, content: "Quiero cancelar mi pedido, lo hice dos veces sin querer."}
    - {role: assistant, content: "Claro. ¿Cuál es el número del pedido repetido?"}
    - {role: user, content: "Es el A-55812."}
    - {role: assistant, content: null, tool_calls: [{type: function, function: {name: cancel_order, arguments: {order_id: A-55812, reason: duplicate}}}]}
    - {role: tool, content: '{"cancelled": true, "refund": {"amount": 37.9, "currency": "EUR", "business_days": 5}}'}
    - {role: assistant, content: "Listo: el pedido A-55812 está cancelado. Recibirás 37,90 € en un plazo de cinco días hábiles."}
- kind: languages
  text: "Байкал — самое глубокое озеро на планете. Зимой оно покрывается прозрачным льдом, по которому прокладывают дороги, а летом вода у берегов прогревается лишь ненадолго. В озеро впадают сотни рек, но вытекает только одна, Ангара. Учёные каждый год берут пробы воды, чтобы понять, как меняется планктон: от него зависят и рыба, и нерпа. Жители прибрежных посёлков говорят, что лёд теперь встаёт позже, чем во времена их детства, и туристов стало заметно больше."
- kind: languages
  text: "Щоб зварити борщ, спершу готують бульйон, а тим часом окремо тушкують буряк із морквою та цибулею. Картоплю кладуть раніше за капусту, бо вона вариться довше. Наприкінці додають часник і зелень. Кожна родина має власний рецепт, проте всі погоджуються, що наступного дня страва смакує краще."
- kind: languages
  text: "भारत में मानसून आम तौर पर जून की शुरुआत में केरल पहुँचता है और कुछ हफ़्तों में पूरे देश में फैल जाता है। किसान इसी बारिश के भरोसे धान, कपास और दालें बोते हैं। अगर वर्षा देर से हो, तो फ़सल कमज़ोर रह जाती है और बाज़ार में दाम बढ़ने लगते हैं। इसलिए कई गाँवों में लोग तालाबों की सफ़ाई करके पानी जमा करते हैं।"
- kind: languages
  text: "সুন্দরবন পৃথিবীর সবচেয়ে বড় ম্যানগ্রোভ বন। জোয়ারের সময় নোনা জল বনের ভেতরে ঢুকে পড়ে, আবার ভাটায় নেমে যায়। এখানকার মানুষ মাছ ধরে ও মধু সংগ্রহ করে জীবিকা চালান। ঝড়ের সময় এই বন উপকূলের গ্রামগুলোকে রক্ষা করে।"
- kind: languages
  text: "ตลาดเช้าเริ่มคึกคักตั้งแต่ก่อนพระอาทิตย์ขึ้น แม่ค้านำผักสด ผลไม้ และปลามาวางขายริมคลอง คนทำงานมักแวะซื้อข้าวเหนียวกับหมูปิ้งก่อนขึ้นรถ เมื่อถึงเวลาสายอากาศเริ่มร้อน ร้านส่วนใหญ่ก็เก็บของกลับบ้าน"
- kind: languages
  text: "Đồng bằng sông Cửu Long là vùng trồng lúa lớn nhất Việt Nam. Vào mùa nước nổi, phù sa bồi đắp cho ruộng đồng và người dân chuyển sang đánh bắt cá. Những năm gần đây, nước mặn xâm nhập sâu hơn nên nhiều gia đình đã thử nuôi tôm xen với một vụ lúa."
- kind: languages
  text: "İstanbul'da vapurlar her gün binlerce yolcuyu iki kıta arasında taşır. Sabahları güvertede çay içenler martılara simit atar; akşamları ise herkes gün batımını izlemek için pencere kenarını seçer. Yoğun sis olduğunda seferler iptal edilir ve köprülerde uzun kuyruklar oluşur."
- kind: languages
  text: "Puszcza Białowieska to jeden z ostatnich fragmentów pierwotnego lasu nizinnego w Europie. Martwych drzew się tu nie usuwa, ponieważ żyją w nich setki gatunków owadów i grzybów. Żubry najłatwiej zobaczyć zimą o świcie, kiedy wychodzą na łąki w poszukiwaniu pożywienia."
- kind: languages
  text: "Η ελιά καλλιεργείται στη Μεσόγειο εδώ και χιλιάδες χρόνια. Η συγκομιδή αρχίζει το φθινόπωρο και ο καρπός πρέπει να φτάσει γρήγορα στο ελαιοτριβείο, ώστε το λάδι να κρατήσει το άρωμά του."
- kind: languages
  text: "ים המלח הוא המקום הנמוך ביותר ביבשה. מימיו מלוחים כל כך שאפשר לצוף בהם בלי מאמץ, אבל המפלס יורד משנה לשנה והחוף הולך ומתרחק."
- kind: languages
  text: "Mvua za masika huanza mwezi wa tatu, na wakulima hutayarisha mashamba yao mapema. Wengi hupanda mahindi pamoja na maharagwe ili udongo usipoteze rutuba. Baada ya mavuno, sehemu ya mazao huuzwa sokoni na iliyobaki huhifadhiwa kwa ajili ya familia."
- kind: code
  text: |
    diff --git a/deploy/worker.yaml b/deploy/worker.yaml
    @@ -8,12 +8,15 @@ spec:
    -  replicas: 2
    +  replicas: 6
       template:
         spec:
           containers:
             - name: worker
    -          image: worker:1.14.2
    +          image: worker:1.15.0
    +          resources:
    +            limits: {cpu: "2", memory: 4Gi}

    2024-06-03T11:42:07.118Z INFO  queue=images job=9f2c61 attempt=1 started
    2024-06-03T11:42:37.120Z WARN  queue=images job=9f2c61 timeout after 30.002s, retrying in 4s
    2024-06-03T11:42:41.377Z ERROR queue=images job=9f2c61 attempt=2 exit=137 (out of memory)
- kind: code
  text: |
    <!doctype html>
    <html lang="en">
    <head><meta charset="utf-8"><title>Stock</title>
    <style>td{padding:.25rem .5rem;border-bottom:1px solid #ddd}.low{color:#b3261e}</style></head>
    <body><table id="stock"><tr><th>sku</th><th>count</th></tr>
    <tr><td>B-1042</td><td class="low">3</td></tr><tr><td>C-7781</td><td>148</td></tr></table>
    <script>document.querySelectorAll(".low").forEach(e=>e.title=`reorder ${50-+e.textContent}`)</script>
    </body></html>
