if exists("b:current_syntax") | finish | endif
let b:current_syntax = "gnn"

syntax match gnnFunction /\v<\w+\ze\(/
" An identifier followed by an assignment or a field access is not a keyword.
syntax match gnnKeyword /\v\.@1<!<(use|const|graph|node|edge|layer|model|train|predict|minimize|output|return|order|repeat|shared|for|if|scan|converge|message|aggregate|update|pass|and|or|not|as|at|else|from|in)>(\s*(\.\a|[,:)\]]|[-+*\/]?\=))@!/
syntax match gnnType /\v(:\s)@2<=(float|int|bool|class|state)>/
syntax keyword gnnConstant true false none src dst global time
syntax match gnnNumber /\v<\d[0-9_]*(\.\d*)?([eE][-+]?\d+)?/
syntax match gnnString /\v"([^"\\]|\\.)*"?/
syntax match gnnComment /#.*/

for s:group in ["Function", "Keyword", "Type", "Constant", "Number", "String", "Comment"]
  execute "highlight default link gnn" . s:group s:group
endfor
