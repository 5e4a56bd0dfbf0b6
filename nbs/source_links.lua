-- nbdev links each definition to its source file, relative to a repository that this project does
-- not name. Point the links at the repository that builds the site, or drop them if there is none.
local repository = os.getenv("GITHUB_REPOSITORY")

function Link(link)
  local file = link.target:match("blob/[^/]+/(stvqa/.*)")
  if not file then return nil end
  if not repository then return {} end
  link.target = "https://github.com/" .. repository .. "/blob/HEAD/" .. file
  return link
end
